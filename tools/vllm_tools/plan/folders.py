"""Writes /plan: a folder for each step of a Dockerfile, and the list of what each target must hold."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from vllm_tools.common.model import FOLDER as MODEL_FOLDER
from vllm_tools.common.model.adapters import RECORD as ADAPTERS_RECORD
from vllm_tools.common.model.wanted import split_words
from vllm_tools.plan import cuda_compat, cutlass
from vllm_tools.plan.choices import Choices, choose
from vllm_tools.plan.downloads import Download, add_wheels, write_install
from vllm_tools.plan.expected import expected_contents
from vllm_tools.plan.gpus import flashinfer_targets
from vllm_tools.plan.model import adapters_input, model_input
from vllm_tools.plan.origins import origins
from vllm_tools.plan.slices import Groups, later_slice, runtime_slices, vllm_slices
from vllm_tools.plan.steps import REQUIREMENTS, copy_tools, write_json, write_step
from vllm_tools.plan.yours import write_yours
from vllm_tools.spec.debian import installed_packages, listed_packages
from vllm_tools.spec.devices import TORCH_LAYERS
from vllm_tools.spec.requirements import read_lock

PLAN = Path("/plan")


class _Downloads(dict[str, Download]):
    """The download steps, by the name of their stage without `-files`."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices

    def __missing__(self, name: str) -> Download:
        return self.setdefault(name, Download(self.choices, PLAN / f"{name}-files"))


def _packages(
    choices: Choices, slices: Groups, debian: Mapping[str, list[str]], downloads: _Downloads
) -> None:
    uv = read_lock(REQUIREMENTS / "uv.txt", choices.arch).values()
    write_step("environment", downloads["torch"].group("environment", list(uv)))
    for name, pins in slices.items():
        if name == "wheelhouse":
            add_wheels(PLAN / name, pins)
            write_install(choices, PLAN / name, pins)
        else:
            downloads["extra" if name == "extras" else "torch" if name in TORCH_LAYERS else "stock"].layer(
                name, pins
            )
    for name in ("test", "dev"):
        downloads[name].layer(name, later_slice(choices, name), dict.fromkeys(debian[name], ""))
    # The stage vllm-test-deps strips these pins, and puts them back.
    (downloads["test"].folder / "pins/test.txt").rename(PLAN / "test.txt")


def _vllm(choices: Choices, versions: Mapping[str, str], download: Download) -> None:
    groups = {
        name: download.group(name, pins) for name, pins in vllm_slices(choices, choices.arguments).items()
    }
    download.inputs["unpack"].append("release")
    facts = choices.facts()
    write_step("commit_release", groups["release"], {"release": facts["release"]})
    inputs = {key: facts[key] for key in ("device", "release", "arch", "left_out", "kernels")}
    inputs |= {
        "origin": choices.vllm_origin,
        "runtime": versions,
        "overridden": sorted(choices.additions.overrides),
    }
    for name in ("patch", "pack"):
        write_step(name, PLAN / name, inputs)
    write_step("workspace", PLAN / "workspace")
    write_step("inspect_models", PLAN / "inspect_models", {"cross_built": choices.cross_built})


def _model(choices: Choices) -> list[str]:
    """Returns the paths that the image must then have. They are the same for any adapters, and so is plan.json."""
    write_step("model", PLAN / "model", model := model_input(choices.arguments, Path("/model")))
    write_step(
        "adapters", PLAN / "adapters", adapters := adapters_input(choices.arguments, Path("/adapters"))
    )
    inputs = {
        "words": split_words(choices.arguments["MODEL_ARGS"], "MODEL_ARGS"),
        "load_format": model["wanted"].load_format,
        "cross_built": choices.cross_built,
    }
    write_step("fit_adapters", PLAN / "fit_adapters", inputs)
    return [path for path, wanted in ((MODEL_FOLDER, model["model"]), (ADAPTERS_RECORD, adapters)) if wanted]


def _cpu(choices: Choices, debian: Mapping[str, list[str]], downloads: _Downloads) -> None:
    toolchain = downloads["toolchain"].layer("toolchain", [], dict.fromkeys(debian["build"], ""))
    copy_tools(toolchain, "apt/prepare-onednn.sh", "vllm_tools/common/kernels/onednn.cmake")
    if (onednn := Path("/onednn/CMakeLists.txt")).exists():
        shutil.copytree(onednn.parent, toolchain / "onednn", symlinks=True)
    else:
        downloads["toolchain"].inputs["debian_source"]["toolchain"] = "libdnnl-dev"
    inputs = {"isa": choices.cpu_isa, "workaround": choices.arguments["ONEDNN_WORKAROUND"]}
    write_step("compile_cpu", PLAN / "compile_cpu", inputs)


def _cuda(choices: Choices, debian: Mapping[str, list[str]], downloads: _Downloads) -> None:
    downloads["toolchain"].layer("toolchain", [], dict.fromkeys(debian["build-cuda"], ""))
    write_step("cuda_home", downloads["stock"].folder / "out/nvidia-compilers")
    write_step(
        "compile_cuda",
        PLAN / "compile_cuda",
        {"kernels": choices.kernels, "gpus": list(map(str, choices.gpus))},
    )
    targets = list(flashinfer_targets(choices).items())
    write_step("compile_flashinfer", PLAN / "compile_flashinfer", {"targets": targets})
    for name, install in (("cutlass", cutlass.install), ("cuda-compat", cuda_compat.install)):
        (PLAN / name).mkdir()
        if any((context := Path("/", name)).iterdir()):
            install(context, PLAN / name)


def main(device: str) -> None:
    choices = choose(
        {"VLLM_VERSION": "", **os.environ, "DEVICE": device}, Path("/locks"), Path("/wheelhouse")
    )
    listed = {path.stem: listed_packages(path) for path in (REQUIREMENTS / "debian").glob("*.txt")}
    lacking = {name for name, optional in listed["runtime"].items() if optional} - installed_packages()
    debian = {name: [each for each in packages if each not in lacking] for name, packages in listed.items()}
    slices, downloads = runtime_slices(choices, choices.arguments), _Downloads(choices)
    runtime = [pin for pins in slices.values() for pin in pins]

    model_paths = _model(choices)
    _packages(choices, slices, debian, downloads)
    _vllm(choices, {pin.name: pin.version for pin in runtime}, downloads["vllm"])
    {"cpu": _cpu, "cuda": _cuda}[device](choices, debian, downloads)
    write_yours(choices, runtime, Path("/additions"), downloads["your"], downloads["your-debian"])
    for download in downloads.values():
        download.write()
    write_json(
        write_step("tools", PLAN / "tools") / "image.json",
        choices.facts() | {"debian_left_out": sorted(lacking)},
    )
    for target, contents in expected_contents(choices, runtime, debian).items():
        if target == "vllm-openai":
            contents["paths"] = [*contents["paths"], *model_paths]
        write_json(PLAN / f"{target}.json", contents | origins(choices, target))
