"""A stand-in for triton-cpu that runs kernels: python -m support.interpreted_triton FOLDER

It is PyPI's Triton, relabelled +cpu, with the interpreter switched on and a `cpu` backend that compiles nothing.
With it the tests can serve a release that needs triton-cpu where that wheel cannot be downloaded.
It is a test fixture: it is many times slower than triton-cpu, and says nothing about that project's compiler.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from support.stand_ins import REAL_LOCKS, RELEASE
from support.wheels import make_wheel
from vllm_tools.plan.pins import read_release
from vllm_tools.spec.requirements import read_lock

TAG = "cp313-cp313-manylinux_2_28_x86_64"
# GPU compilers, GPU libraries and the profiler: 400 MB that the interpreter never opens.
LEFT_OUT = ("triton/backends/nvidia/bin/", "triton/backends/nvidia/lib/", "triton/_C/libproton.so")
EDITS = {
    "triton/knobs.py": (b'env_bool("TRITON_INTERPRET")', b'env_bool("TRITON_INTERPRET", True)'),
    # vLLM's warm-up can sample from logits that are all NaN, and NumPy's nanargmax raises an error for those.
    "triton/runtime/interpreter.py": (
        b"idx_reduce_op=np.nanargmax",
        b"idx_reduce_op=lambda values, **how: np.argmax(np.fmax(values, -np.inf), **how)",
    ),
}

COMPILER = """
from triton.backends.compiler import BaseBackend


class StandInBackend(BaseBackend):
    @staticmethod
    def supports_target(target):
        return target.backend == "cpu"

    def hash(self):
        return "stand-in"

    def parse_options(self, *arguments):
        raise RuntimeError("this stand-in for triton-cpu interprets kernels, and cannot compile them")

    add_stages = load_dialects = get_module_map = parse_options
"""
DRIVER = """
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase


class StandInDriver(DriverBase):
    @classmethod
    def is_active(cls):
        return True

    def get_current_target(self):
        return GPUTarget("cpu", "x86_64", 1)

    def get_active_torch_device(self):
        import torch

        return torch.device("cpu")

    def get_benchmarker(self, *arguments):
        raise RuntimeError("this stand-in for triton-cpu interprets kernels, and cannot time or launch compiled ones")

    map_python_to_cpp_type = get_benchmarker
"""
# vLLM compiles its Triton kernels before the first request, and that fails on interpreted ones. Its --enforce-eager
# skips that, but torch.compile too. This plugin acts as --kernel-config.enable_jit_warmup=false for every server.
VLLM_PLUGIN = """
def skip_jit_warmup():
    from vllm.config.kernel import KernelConfig

    KernelConfig.enable_jit_warmup = property(lambda self: False, lambda self, value: None)
"""
ENTRY_POINTS = {
    "triton.backends": {name: f"triton.backends.{name}" for name in ("amd", "cpu", "nvidia")},
    "vllm.general_plugins": {"stand_in_triton": "stand_in_triton:skip_jit_warmup"},
}


def _download_generic(folder):
    """The wheel that the CUDA lock pins, checked against its hashes."""
    pin = read_lock(REAL_LOCKS / "cuda/runtime.txt", "x86_64")["triton"]
    hashes = "".join(f" --hash=sha256:{digest}" for digest in pin.hashes)
    (folder / "pin.txt").write_text(f"triton=={pin.version}{hashes}\n")
    target = ["--python-version=3.13", "--platform=manylinux_2_28_x86_64", "--only-binary=:all:"]
    source = ["--no-deps", "--requirement", folder / "pin.txt"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-cache-dir", "--dest", folder]
    subprocess.run([*command, *target, *source], check=True)
    return next(folder.glob("triton-*.whl"))


def _without_debug_data(library, folder):
    path = folder / "library.so"
    path.write_bytes(library)
    subprocess.run(["strip", "--strip-debug", path], check=True)
    return path.read_bytes()


def make_interpreted_triton(folder):
    """Write the wheel into `folder`, under the version that the default release asks for."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(_download_generic(Path(scratch))) as generic,
    ):
        files = {
            name: generic.read(name)
            for name in generic.namelist()
            if name.startswith("triton/") and not name.startswith(LEFT_OUT) and not name.endswith("/")
        }
        files["triton/_C/libtriton.so"] = _without_debug_data(files["triton/_C/libtriton.so"], Path(scratch))
    for name, (old, new) in EDITS.items():
        assert files[name].count(old) == 1, f"Triton has changed {old!r} in {name}"
        files[name] = files[name].replace(old, new)
    files["triton/backends/cpu/__init__.py"] = '"""A stand-in for tests. This is not triton-cpu."""\n'
    files["triton/backends/cpu/compiler.py"] = COMPILER
    files["triton/backends/cpu/driver.py"] = DRIVER
    files["stand_in_triton.py"] = VLLM_PLUGIN
    version = read_release(REAL_LOCKS.parent, RELEASE)["triton_cpu"]["version"]
    return make_wheel(folder, "triton", version, files, tag=TAG, entry_points=ENTRY_POINTS)


if __name__ == "__main__":
    print(make_interpreted_triton(Path(sys.argv[1])))
