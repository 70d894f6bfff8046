"""From a warm run's caches to the image, and from there to a server's own folders."""

import json

import pytest

from support.launcher import machine
from vllm_tools.image.start import warm_caches
from vllm_tools.image.start.caches import PRIVATE_FOLDERS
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


def cpu(folder, model):
    return machine(folder / model, {"/proc/cpuinfo": f"model\t: {model}\nmodel name\t: CPU {model}\n"})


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
        path.write_text(text)
    key, description = warm_caches.hardware(system)
    target = folder / "store" / key / code
    layer.gather(folder / "caches", target, target, private)
    layer.record(target, description, warm_caches.settings(words, {}))


def start(folder, system, words=WORDS, **variables):
    """The notes, and the files that the server finds."""
    environ = {variable: f"{folder}/own/{name}" for variable, name in PRIVATE_FOLDERS.items()}
    environ |= {CODE_KEY: "first"} | variables
    notes = list(warm_caches.use(words, environ, system, folder / "store"))
    found = (path for path in (folder / "own").rglob("*") if path.is_file())
    return " ".join(notes), {path.relative_to(folder / "own").as_posix(): path.read_text() for path in found}


def test_compiled_files_arrive_with_their_paths_moved(tmp_path):
    warm(tmp_path, system := cpu(tmp_path, "1"))
    group = json.dumps({"cubin": f"{tmp_path}/own/triton/KEY/kernel.cubin"})
    assert start(tmp_path, system) == (
        "",
        {"vllm/graph/model": "compiled", "triton/KEY/__grp__kernel.json": group},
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
    warm(tmp_path, system := cpu(tmp_path, "1"))
    gpus("NVIDIA L4, 8.9")
    note, files = start(tmp_path, system)
    assert ("this machine is CPU 1 with NVIDIA L4" in note, files) == (True, {})
    gpus("NVIDIA H100, 9.0\nNVIDIA H100, 9.0")
    assert start(tmp_path, system)[1]


@pytest.mark.parametrize(
    ("words", "variables", "named"),
    [
        (["/", "--max-model-len", "32"], {}, "(--max-model-len)"),
        (["/usr", *WORDS[1:]], {}, "(the model)"),
        (WORDS, {"VLLM_USE_AOT_COMPILE": "0"}, "(VLLM_USE_AOT_COMPILE)"),
        ([*WORDS, "--port=1", "--api-key=a", "--disable-log-stats"], {"VLLM_SERVICE_HOST": "a"}, ""),
        (WORDS, {"VLLM_STORE_PASSWORD": "weak"}, ""),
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
