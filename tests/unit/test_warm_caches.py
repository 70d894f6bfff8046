"""From a warm run's caches to the image, and from there to a server's own folders."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from support.launcher import machine
from vllm_tools.image.start import warm_caches
from vllm_tools.image.start.caches import PRIVATE_FOLDERS, cpu_key
from vllm_tools.image.start.commands import CODE_KEY
from vllm_tools.image.start.warm import CACHES, layer
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.secrets import secret_values

WORDS = ["/", "--max-model-len=64"]
FILES = {
    "vllm/graph/model": "compiled",
    "triton/KEY/__grp__kernel.json": json.dumps({"cubin": f"{CACHES}/triton/KEY/kernel.cubin"}),
    "vllm/servers.lock": "",
    "vllm/graph/cache_key_factors.json": '{"VLLM_SETTING": "in clear"}',
    "xdg/download": "not compiled",
}
WORKSPACE = "flashinfer/.cache/flashinfer/1.0/90a"


def cpu(folder, model, cuda=False):
    files = {"/proc/cpuinfo": f"flags\t: avx{model}\nmodel name\t: CPU {model}\n"}
    return machine(folder / model, files | ({"/usr/local/cuda/version": ""} if cuda else {}))


@pytest.fixture(autouse=True)
def gpus(tmp_path, monkeypatch):
    """Sets what nvidia-smi lists. Until then, there is no such program."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(listed):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def warm(folder, system, files=FILES, words=WORDS, code="first", private=()):
    for name, text in files.items():
        (path := folder / "caches" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(text))
    key, description = warm_caches.hardware(system)
    target = folder / "store" / key / code
    layer.gather(folder / "caches", cpu_key(system), target, target, private)
    layer.record(target, description, warm_caches.settings(words, {}))


def start(folder, system, words=WORDS, **variables):
    """The notes, and the files that the server finds."""
    environ = {variable: f"{folder}/own/{name}" for variable, name in PRIVATE_FOLDERS.items()}
    environ |= {CODE_KEY: "first"} | variables
    notes = list(warm_caches.use(words, environ, system, folder / "store"))
    found = (path for path in (folder / "own").rglob("*") if path.is_file())
    return " ".join(notes), {
        path.relative_to(folder / "own").as_posix(): os.fsdecode(path.read_bytes()) for path in found
    }


def test_compiled_files_arrive_with_their_paths_moved(tmp_path):
    warm(tmp_path, system := cpu(tmp_path, "1"))
    note, files = start(tmp_path, system)
    cubin = json.loads(files.pop("triton/KEY/__grp__kernel.json"))["cubin"]
    assert Path(cubin) == tmp_path / "own/triton/KEY/kernel.cubin"
    assert (note, files) == ("", {"vllm/graph/model": "compiled"})


def test_the_paths_in_a_saved_model_are_moved_too(tmp_path):
    saved = pickle.dumps([pickle.dumps(f"{CACHES}/inductor/kernel.py"), f"{CACHES}/triton-home"])
    warm(tmp_path, system := cpu(tmp_path, "1"), {"vllm/graph/model": saved})
    inner, folder = pickle.loads(os.fsencode(start(tmp_path, system)[1]["vllm/graph/model"]))
    assert Path(pickle.loads(inner)) == tmp_path / "own/inductor/kernel.py"
    assert Path(folder) == tmp_path / "own/triton-home"


def test_what_the_server_wrote_counts_as_compiled_and_what_was_copied_does_not(tmp_path):
    warm(tmp_path, system := cpu(tmp_path, "1"), FILES | {"inductor/a.main.so": "", "triton/KEY/a.llir": ""})
    (stored,) = (tmp_path / "store").glob("*/first")
    for file in stored.rglob("*"):
        os.utime(file, (1, 1))
    start(tmp_path, system)
    assert list(layer.compiled(tmp_path / "own", cpu_key(system), stored)) == []
    written = ["inductor/a.best_config", "triton/KEY/a.llir", "vllm/graph/model"]
    for name in (*written, "vllm/servers.lock", "triton/KEY/unpacked.cubin"):
        (tmp_path / "own" / name).write_text("")
    assert list(layer.compiled(tmp_path / "own", cpu_key(system), stored)) == written


def test_flashinfers_tuning_results_are_kept_and_its_downloads_are_not(tmp_path):
    kept = {
        "flashinfer/.cache/flashinfer/autotune/v2/a.json": "",
        f"{WORKSPACE}/cached_ops/b_cute_dsl/c.o": "",
    }
    others = [
        "flashinfer/.cache/flashinfer/cubins/a.cubin",
        f"{WORKSPACE}/generated/a.cu",
        f"{WORKSPACE}/jit.log",
    ]
    warm(tmp_path, system := cpu(tmp_path, "1"), kept | dict.fromkeys(others, ""))
    assert start(tmp_path, system)[1] == kept


FLASHINFER = """
import os, pathlib
from types import SimpleNamespace as AOTProvider
FLASHINFER_WORKSPACE_DIR = pathlib.Path(os.environ["FLASHINFER_WORKSPACE_BASE"], ".cache/flashinfer/1.0/90a")
flashinfer_version = "1.0"
"""
LOAD_MODULES = """
import runpy, sys
runpy.run_path(sys.argv[1], run_name="sitecustomize")
from flashinfer.jit import core, env
for each in getattr(env, "FLASHINFER_AOT_PROVIDERS", ()):
    print(*each.cuda_architectures, *((each.jit_cache_dir / name / f"{name}.so").read_text() for name in each.modules))
"""


@pytest.mark.parametrize(
    ("providers", "said"),
    [("FLASHINFER_AOT_PROVIDERS = ()", "sm90a the library"), ("", "so it compiles its modules again")],
)
def test_flashinfer_gets_its_libraries_as_prebuilt_ones_and_none_of_their_sources(tmp_path, providers, said):
    built = f"{WORKSPACE}/cached_ops/sampling"
    warm(tmp_path, system := cpu(tmp_path, "1"), {f"{built}/sampling.so": "the library", f"{built}/a.o": ""})
    assert list(start(tmp_path, system)[1]) == [f"{WORKSPACE}/warmed/sampling/sampling.so"]
    machine(tmp_path / "app", {"flashinfer/jit/env.py": FLASHINFER + providers, "flashinfer/jit/core.py": ""})
    command = [sys.executable, "-BSc", LOAD_MODULES, Path(warm_caches.__file__).with_name("sitecustomize.py")]
    environ = {"FLASHINFER_WORKSPACE_BASE": f"{tmp_path}/own/flashinfer", "XDG_CACHE_HOME": str(tmp_path)}
    assert said in subprocess.check_output(
        command, cwd=tmp_path / "app", env=environ, stderr=subprocess.STDOUT, text=True
    )


def test_a_file_that_another_server_may_be_using_stays(tmp_path):
    warm(tmp_path, system := cpu(tmp_path, "1"))
    start(tmp_path, system)
    (tmp_path / "own/vllm/graph/model").write_text("theirs")
    assert start(tmp_path, system)[1]["vllm/graph/model"] == "theirs"


def test_another_cpu_gets_nothing_until_it_has_been_warmed_too(tmp_path):
    warm(tmp_path, cpu(tmp_path, "1"))
    note, files = start(tmp_path, other := cpu(tmp_path, "2"))
    assert ("warmed on CPU 1" in note, "this machine is CPU 2" in note, files) == (True, True, {})
    warm(tmp_path, other, {"vllm/graph/model": "for CPU 2"})
    note, files = start(tmp_path, other)
    assert (note, files["vllm/graph/model"]) == ("", "for CPU 2")


def test_changed_code_gets_nothing_until_it_has_been_warmed_too(tmp_path):
    warm(tmp_path, system := cpu(tmp_path, "1"))
    note, files = start(tmp_path, system, **{CODE_KEY: "second"})
    assert ("the code has changed" in note, "compiles anew" in note, files) == (True, True, {})
    warm(tmp_path, system, {"vllm/graph/model": "patched"}, code="second")
    note, files = start(tmp_path, system, **{CODE_KEY: "second"})
    assert (note, files["vllm/graph/model"]) == ("", "patched")


def test_another_gpu_gets_nothing_and_more_of_the_same_get_all(tmp_path, gpus):
    gpus("NVIDIA H100, 9.0")
    warm(tmp_path, system := cpu(tmp_path, "1", cuda=True))
    gpus("NVIDIA L4, 8.9")
    note, files = start(tmp_path, system)
    assert ("this machine is NVIDIA L4" in note, files) == (True, {})
    gpus("NVIDIA H100, 9.0\nNVIDIA H100, 9.0")
    assert start(tmp_path, system)[1]


def test_a_gpus_code_is_used_beside_another_cpu_and_that_cpus_code_is_not(tmp_path, gpus):
    gpus("NVIDIA H100, 9.0")
    warm(tmp_path, system := cpu(tmp_path, "1", cuda=True), {"vllm/model": "", "inductor/a.main.so": ""})
    assert start(tmp_path, cpu(tmp_path, "2", cuda=True)) == ("", {"vllm/model": ""})
    assert start(tmp_path, system) == ("", {"vllm/model": "", "inductor/a.main.so": ""})


def test_a_cpu_image_is_keyed_by_the_cpu_even_beside_a_gpu(tmp_path, gpus):
    gpus("NVIDIA H100, 9.0")
    assert warm_caches.hardware(system := cpu(tmp_path, "1")) == (cpu_key(system), "CPU 1")


@pytest.mark.parametrize(
    ("words", "variables", "named"),
    [
        (["/", "--max-model-len", "32"], {}, "(--max-model-len)"),
        (["/usr", *WORDS[1:]], {}, "(the model)"),
        (WORDS, {"VLLM_USE_AOT_COMPILE": "0"}, "(VLLM_USE_AOT_COMPILE)"),
        ([*WORDS, "--port=1", "--api-key=a", "--disable-log-stats"], {"VLLM_SERVICE_HOST": "a"}, ""),
        (WORDS, {"VLLM_STORE_PASSWORD": "weak"}, ""),
        ([*WORDS, "--lora-modules", "a=/a"], {}, ""),
        (["/", "--enforce-eager"], {}, ""),
    ],
)
def test_settings_that_may_not_fit_are_named(tmp_path, words, variables, named):
    warm(tmp_path, system := cpu(tmp_path, "1"))
    note = start(tmp_path, system, words, **variables)[0]
    assert named in note if named else not note


def test_a_cache_that_cannot_be_written_is_reported(tmp_path):
    warm(tmp_path, system := cpu(tmp_path, "1"))
    assert "could not be copied" in start(tmp_path, system, VLLM_CACHE_ROOT="/dev/null/vllm")[0]
    assert "the path has over" in start(tmp_path, system, TRITON_CACHE_DIR=f"{tmp_path}/{'a' * 200}")[0]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"HF_TOKEN": "open sesame"}, []),
        ({"AWS_SECRET_ACCESS_KEY": "open sesame"}, []),
        ({"https_proxy": "http://me:open%20sesame@proxy.invalid:3128"}, []),
        ({}, ["--hf-tok=open sesame"]),
    ],
)
def test_a_file_with_a_secret_stops_the_warming(tmp_path, variables, words):
    private = secret_values(variables | {"TOKENIZERS_PARALLELISM": "compiled"}, words)
    warm(tmp_path, system := cpu(tmp_path, "1"), private=private)
    with pytest.raises(ToolError, match="vllm/config holds a secret"):
        warm(tmp_path, system, {"vllm/config": "login='open sesame'"}, private=private)
