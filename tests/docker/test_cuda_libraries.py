"""cuBLAS and NCCL, which are newer than torch pins, and the neighbours of the files that make room for them."""

import json
import re

import pytest

from support.launcher import SITE
from vllm_tools.spec.libraries import faulty_range

pytestmark = pytest.mark.cuda

LOADED = """
import ctypes, json, torch
from importlib.metadata import version

mapped = {line.split()[-1] for line in open("/proc/self/maps")}
paths = {name: [path for path in mapped if f"/lib{name}.so" in path] for name in ("cublas", "cublasLt", "nccl")}
ctypes.CDLL(paths["nccl"][0]).ncclGetVersion(ctypes.byref(nccl := ctypes.c_int()))
print(json.dumps({
    "paths": paths,
    "cublas": ctypes.CDLL(paths["cublasLt"][0]).cublasLtGetVersion(),
    "nccl": nccl.value,
    "wheels": [version("nvidia-cublas"), version("nvidia-nccl-cu13")],
}))
"""

# Each symbol is looked up as the loader would, with its version. vLLM's wrapper of NCCL names its own in Python.
SYMBOLS = rf"""
import ctypes, json, pathlib, re, subprocess, torch
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary

lookup = ctypes.CDLL(None).dlvsym
lookup.restype, lookup.argtypes = ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p]
libraries = [ctypes.CDLL(name) for name in ("libcublas.so.13", "libcublasLt.so.13", "libnccl.so.2")]

def resolves(symbol):
    name, _, version = symbol.partition("@")
    return any(
        lookup(each._handle, name.encode(), version.encode()) if version else hasattr(each, name)
        for each in libraries
    )

needed = {{"pynccl": [function.name for function in NCCLLibrary.exported_functions]}}
for package in ("torch", "vllm", "nvidia"):
    files = [path for path in pathlib.Path("{SITE}", package).rglob("*") if re.search(r"\.so[.\d]*$", path.name)]
    listed = subprocess.check_output(["nm", "-D", "--undefined-only", *files], text=True)
    needed[package] = sorted(set(re.findall(r" U ((?:cublas|p?nccl)\S+)", listed)))
needed["planted"] = ["cublasAbsent", "cublasCreate_v2@libcublas.so.12"]
print(json.dumps({{user: [len(names), [n for n in names if not resolves(n)]] for user, names in needed.items()}}))
"""

NEIGHBOURS = """
import ctypes, json, pathlib, sys, triton, triton.profiler, tokenspeed_triton
from tokenspeed_triton.backends.compiler import GPUTarget

for folder in (triton.knobs.proton.cupti_lib_dir, triton.knobs.proton.cupti_lib_blackwell_dir):
    ctypes.CDLL(f"{folder}/libcupti.so").cuptiGetVersion

pathlib.Path("/tmp/kernel.py").write_text('''
import tokenspeed_triton, tokenspeed_triton.language as tl
@tokenspeed_triton.jit
def exponential(values):
    tl.store(values, tl.exp(tl.load(values)))
''')
sys.path.insert(0, "/tmp")
from kernel import exponential
source = tokenspeed_triton.compiler.ASTSource(exponential, {"values": "*fp32"})
print(json.dumps(tokenspeed_triton.compile(source, target=GPUTarget("cuda", 100, 32)).asm["cubin"][:4].hex()))
"""


def answer(containers, image, source):
    result = containers.python(image, source, 300)
    assert result.code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def test_torch_loads_the_locked_libraries(containers, image):
    loaded = answer(containers, image, LOADED)
    assert all(
        len(paths) == 1 and paths[0].startswith(f"{SITE}/nvidia/") for paths in loaded["paths"].values()
    )
    cublas, nccl = ("{}{:0>2}{:0>2}".format(*wheel.split(".")) for wheel in loaded["wheels"])
    assert (loaded["cublas"], loaded["nccl"]) == (int(cublas), int(nccl))
    assert not faulty_range(loaded["wheels"][0])


def test_every_symbol_that_is_needed_from_them_resolves(containers, image):
    found = answer(containers, image, SYMBOLS)
    assert found.pop("planted") == [2, ["cublasAbsent", "cublasCreate_v2@libcublas.so.12"]]
    assert {user: missing for user, (_, missing) in found.items() if missing} == {}
    assert all(count for count, _ in found.values()), found


@pytest.mark.slow
def test_the_gate_accepts_them_and_the_installers_keep_them(containers, image):
    commands = "pip install --no-index torch && uv pip install --offline torch && vllm-add --record"
    result = containers.run(image, ["-c", commands], entrypoint=["sh"], user="0")
    assert result.code == 0, result.output
    assert re.search(r"ok +dependencies: .*newer than pinned, on purpose: nvidia-cublas", result.stdout)
    assert "the lock already has every installed version" in result.stdout
    assert not re.search("^warning", result.stdout, re.MULTILINE)


def test_both_tritons_work_without_the_removed_files(containers, image):
    assert bytes.fromhex(answer(containers, image, NEIGHBOURS)) == b"\x7fELF"
    patterns = ["-name", "libtriton_amd_codegen.so", "-o", "-path", "*/cupti*/*.a"]
    assert containers.run(image, [SITE, *patterns], entrypoint=["find"]).stdout == ""
