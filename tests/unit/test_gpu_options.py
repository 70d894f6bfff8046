"""`--gpu` from the command to the plan, and the flag that gives a container its GPUs."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.command import fails, succeeds, vllm_images
from vllm_images import gpus, paths
from vllm_images.build.recipe import make_recipe
from vllm_images.build.request import Request
from vllm_images.build.summary import limits
from vllm_images.image_file import apply, model
from vllm_images.network import Network
from vllm_tools.plan.choices import choose
from vllm_tools.plan.expected import expected_contents
from vllm_tools.plan.gpus import flashinfer_targets
from vllm_tools.spec.devices import RELEASE
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.gpus import COMMON, GPUS

CDI = "--device=nvidia.com/gpu=all"
DISCOVERED = {"DiscoveredDevices": [{"Source": "cdi", "ID": "nvidia.com/gpu=all"}]}


def recipe(*names, **options):
    return make_recipe(Request("cuda", gpu=list(names), **options), Network(), "x86_64")


def program(folder, name, script=""):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def test_the_flag_may_be_repeated_and_its_order_does_not_matter():
    done = vllm_images(
        "build", "--print", "--device", "cuda", "--gpu", "h100", "--gpu", "8.0", "--gpu", "h200"
    )
    succeeds(done)
    assert "--build-arg=GPU=8.0,9.0a " in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gpu", "h100"], "does not apply to the cpu image"),
        (["--device", "cuda", "--gpu", "h1000"], "h100, h200"),
        (["--device", "cuda", "--gpu", "h100", "--gpu", "none"], "give none alone"),
    ],
)
def test_a_wrong_gpu_is_refused(options, message):
    assert message in fails(vllm_images("build", "--print", *options))


@pytest.mark.parametrize(
    ("device", "flags", "expected"), [("cuda", [], ["h100"]), ("cuda", ["a100"], ["a100"]), ("cpu", [], [])]
)
def test_the_image_file_has_the_key_and_the_flag_wins(tmp_path, device, flags, expected):
    (tmp_path / model.NAME).write_text('gpu = ["h100"]\n')
    assert apply._with_options(Request(device, gpu=flags), model.read(tmp_path / model.NAME)).gpu == expected


def test_the_gate_expects_the_modules_and_the_summary_names_them():
    made = recipe("t4", "h100")
    plan = expected_contents(made.choices, [], {"runtime": [], "test": [], "dev": []})["vllm-openai"]
    assert [path for path in plan["paths"] if "flashinfer" in path] == [
        "/opt/vllm-images/flashinfer/sm90a/sampling/sampling.so"
    ]
    assert made.choices.facts()["gpus"] == ["7.5", "9.0a"]
    assert "compiled for 9.0a" in " ".join(limits(made))
    assert "the first start compiles" in " ".join(limits(recipe("none")))


def test_all_gives_every_common_gpu_a_sampler_and_a_named_one_the_rest_too():
    made = recipe("all", "h100")
    targets = flashinfer_targets(made.choices)
    assert [str(target) for target, whole in targets.items() if whole] == ["9.0a"]
    uncovered = [
        names[0] for gpu, names in GPUS.items() if not any(t.runs_on(gpu.capability) for t in targets)
    ]
    assert uncovered == ["t4", "thor"]
    assert "sampler is compiled for every common GPU, and its default" in " ".join(limits(made))


def test_the_bare_dockerfile_has_the_samplers():
    choices = choose({"DEVICE": "cuda", "TARGETARCH": "amd64"}, paths.CONTEXT / "requirements", {})
    assert flashinfer_targets(choices) == dict.fromkeys(COMMON, False)


def test_all_does_not_say_what_to_compile_vllms_kernels_for():
    with pytest.raises(ToolError, match="no GPU is named"):
        recipe("all", compile_kernels=True)


def test_nothing_is_compiled_beside_flashinfers_own_kernels():
    assert flashinfer_targets(recipe("h100", flashinfer_kernels=True).choices) == {}


def test_modules_are_not_compiled_for_a_flashinfer_that_is_replaced_later():
    made = recipe("all", "h100")
    choices = replace(made.choices, wheelhouse={"flashinfer-python": None})
    assert flashinfer_targets(choices) == {}
    assert "Your own FlashInfer gets none" in " ".join(limits(replace(made, choices=choices)))


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ("echo 9.0; echo 9.0; echo 8.9", {}, "8.9,9.0a"),
        ("echo 7.0", {}, "all"),
        ("echo 9.0; exit 9", {}, "all"),
        (None, {}, "all"),
        ("echo 9.0", {"push": True}, "all"),
        ("echo 9.0", {"push": True, "gpu": ["native"]}, "9.0a"),
        ("echo 9.0", {"platform": "linux/arm64"}, "all"),
        ("echo 9.0", {"gpu": ["Native", "ALL", "a100"]}, "all,8.0,9.0a"),
        ("echo 9.0", {"gpu": ["none"]}, "none"),
    ],
)
def test_the_default_is_this_machines_gpus_unless_the_image_goes_elsewhere(
    tmp_path, monkeypatch, script, options, expected
):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    if script:
        program(tmp_path, "nvidia-smi", script)
    assert make_recipe(Request("cuda", **options), Network(), "x86_64").arguments["GPU"] == expected


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_make_passes_its_gpu_to_a_cuda_build_only(tmp_path, device):
    program(tmp_path, "vllm-images", 'echo "$@"')
    make = ["make", "--silent", f"--old-file={tmp_path}/vllm-images", f"BIN={tmp_path}", "images"]
    said = subprocess.check_output([*make, f"DEVICE={device}", "GPU=none"], cwd=paths.CONTEXT, text=True)
    assert f"--device {device}" in said
    assert ("--gpu none" in said) == (device == "cuda")


@pytest.mark.parametrize(
    ("gpus", "docker", "said"),
    [
        ("", "exit 0", "no NVIDIA GPU"),
        ("GPU 0", "exit 1", "no Docker engine"),
        ("GPU 0", 'echo "$@"', "--gpus all"),
    ],
)
def test_the_gpu_tests_run_only_with_a_gpu_and_docker(tmp_path, monkeypatch, gpus, docker, said):
    for name, script in {"vllm-images": "true", "nvidia-smi": f"echo {gpus}", "docker": docker}.items():
        program(tmp_path, name, script)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    make = ["make", "--silent", f"--old-file={tmp_path}/vllm-images", f"BIN={tmp_path}", "test-gpu"]
    assert said in subprocess.check_output(make, cwd=paths.CONTEXT, text=True)


def test_a_remote_engine_does_not_get_this_machines_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    program(tmp_path, "nvidia-smi", "echo 9.0")
    assert make_recipe(Request("cuda"), Network(), "x86_64", remote=True).arguments["GPU"] == "all"


@pytest.mark.parametrize(
    ("info", "hook", "spec", "expected"),
    [
        ({}, False, "", None),
        ({}, True, "", "--gpus=all"),
        ({"Runtimes": {"nvidia": {}}}, False, "", "--gpus=all"),
        (DISCOVERED, False, "", CDI),
        (DISCOVERED | {"Runtimes": {"nvidia": {}}}, False, "", CDI),
        (DISCOVERED, True, "", "--gpus=all"),
        ({"CDISpecDirs": ["."]}, False, "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\n", CDI),
        ({"CDISpecDirs": ["."]}, False, json.dumps({"kind": "nvidia.com/gpu"}), CDI),
        ({"CDISpecDirs": ["."]}, False, "kind: management.nvidia.com/gpu\n", None),
        ({"CDISpecDirs": []}, False, "kind: nvidia.com/gpu\n", None),
        ({"Podman": True}, True, "kind: nvidia.com/gpu\n", CDI),
    ],
)
def test_the_flag_that_passes_the_gpus(tmp_path, monkeypatch, info, hook, spec, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_PODMAN_CDI_FOLDERS", ["."])
    (tmp_path / "nvidia.yaml").write_text(spec)
    if hook:
        program(tmp_path, "nvidia-container-runtime-hook")
    assert gpus.offered_flag(SimpleNamespace(info=info)) == expected


def test_a_stored_lock_with_a_faulty_cublas_opens_and_the_summary_names_it(tmp_path, monkeypatch):
    assert "cuBLAS" not in " ".join(limits(recipe()))
    runtime = (
        shutil.copytree(paths.CONTEXT / "requirements" / RELEASE, tmp_path / RELEASE) / "cuda/runtime.txt"
    )
    runtime.write_text(re.sub(r"nvidia-cublas==\S+", "nvidia-cublas==13.1.1.3", runtime.read_text()))
    monkeypatch.setenv("VLLM_IMAGES_LOCKS", str(tmp_path))
    assert "Faulty: cuBLAS 13.1.1.3" in " ".join(limits(recipe()))
