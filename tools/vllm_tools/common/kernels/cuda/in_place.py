"""vllm-rebuild on CUDA: compiles, into a checkout, the extensions in which it differs from the image."""

import json
from pathlib import Path

from vllm_tools.common.kernels import record
from vllm_tools.common.kernels.check import check_file
from vllm_tools.common.kernels.cmake import Project
from vllm_tools.common.kernels.cuda import cutlass
from vllm_tools.common.kernels.cuda.project import SITE, build_extensions, cutlass_for, libraries, project
from vllm_tools.common.kernels.cuda.touched import touched
from vllm_tools.common.wheel import external
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import IMAGE_JSON
from vllm_tools.spec.gpus import Target, wanted_gpus

# What the image's extensions were compiled from.
IMAGES_SOURCE = Path("/usr/src/vllm-kernels")


def _gpus(named: list[str], build: Path) -> list[Target]:
    """Those named, or those of the last run, or those that the image was built for."""
    last = build / "vllm-images-gpus.txt"
    remembered = last.read_text() if last.is_file() else ",".join(json.loads(IMAGE_JSON.read_text())["gpus"])
    if not (gpus := wanted_gpus(",".join(named) or remembered)):
        raise ToolError(
            "no GPU is named to compile for", "add --gpu ARCH, such as --gpu h100", code="gpu-required"
        )
    last.write_text(",".join(map(str, gpus)))
    return gpus


def _compare_cutlass(source: Path) -> None:
    used, pinned = cutlass.version(cutlass_for(source)[0]), cutlass.pinned(source)
    if used != pinned:
        print(
            f"note: CUTLASS is {used}, and vLLM pins {pinned}. Mount another at {cutlass.OWN}, and add --all."
        )


def _out_of_date(cmake: Project, prefix: Path, gpus: list[Target]) -> list[str]:
    compiled = record.installed(SITE)
    wanted = touched(cmake, IMAGES_SOURCE, gpus, compiled.unused if compiled else ()).extensions
    if compiled and compiled.gpus and not set(map(str, gpus)) <= set(compiled.gpus):
        wanted += compiled.extensions
    # One in the checkout hides the image's, and may hold a change that has since been taken back.
    for name in cmake.extensions():
        if name not in wanted and (found := libraries(prefix / "vllm", name)):
            print(f"note: {found[0]} is compiled again. Delete it to use the image's.")
            wanted.append(name)
    return wanted


def check(source: Path, build: Path, named: list[str], file: Path) -> None:
    cmake = project(source, build, _gpus(named, build))
    cmake.configure()
    check_file(cmake, cmake.extensions(), file, "--gpu")


def rebuild(source: Path, build: Path, prefix: Path, named: list[str], everything: bool) -> None:
    if IMAGES_SOURCE.is_dir():
        fix = f"copy those files back from {IMAGES_SOURCE}, or build the image from a wheel that has your changes"
        external.refuse_changes(IMAGES_SOURCE, source, fix)
    gpus = _gpus(named, build)
    cmake = project(source, build, gpus)
    cmake.configure()
    _compare_cutlass(source)
    extensions = cmake.extensions()
    if IMAGES_SOURCE.is_dir() and not everything:
        wanted = _out_of_date(cmake, prefix, gpus)
        extensions = [name for name in extensions if name in wanted]
    if not extensions:
        print("No kernel differs from the image's, so nothing is compiled. --all compiles every extension.")
        return
    print(f"Compiling for {', '.join(map(str, gpus))}: {', '.join(extensions)}.", flush=True)
    build_extensions(cmake, extensions, prefix)
