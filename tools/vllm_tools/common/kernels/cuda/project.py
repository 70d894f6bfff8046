"""How vLLM's CMake project is set up for CUDA, with the image's nvcc and with nothing to download."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from vllm_tools.common.kernels.cmake import OPTIMISED, Project
from vllm_tools.common.kernels.cuda import cutlass
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.gpus import Target, dotted

CUDA_HOME = Path("/usr/local/cuda")
SITE = Path(sysconfig.get_path("purelib"))
# nvcc takes up to 9 GiB for one of the CUTLASS kernels.
MEMORY_PER_JOB = 9 << 30

_LOAD = """
import ctypes, os, sys
import torch

ctypes.CDLL(sys.argv[1])
try:
    ctypes.CDLL(sys.argv[2], os.RTLD_NOW)
except OSError as error:
    sys.exit(error)
"""


def cutlass_for(source: Path) -> list[Path]:
    return cutlass.copies(SITE, cutlass.pinned(source))


def project(source: Path, build: Path, gpus: Iterable[Target]) -> Project:
    settings = {
        "VLLM_TARGET_DEVICE": "cuda",
        "CMAKE_CUDA_COMPILER": CUDA_HOME / "bin/nvcc",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_FLAGS_RELWITHDEBINFO": OPTIMISED,
        "CMAKE_PROJECT_INCLUDE": Path(__file__).with_name("skip_external.cmake"),
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        # One of vLLM's own kernels includes DeepGEMM's headers, which its wheel has.
        "deepgemm_SOURCE_DIR": SITE / "vllm/third_party",
        **cutlass.settings(cutlass_for(source), SITE, build / "cutlass"),
    }
    variables = {
        "CUDA_HOME": str(CUDA_HOME),
        # vLLM adds the suffix that each kernel needs.
        "TORCH_CUDA_ARCH_LIST": ";".join(dotted(gpu.capability) for gpu in gpus),
        # nvcc's date is that of its install.
        "CCACHE_COMPILERCHECK": "content",
    }
    return Project(source, build, settings, MEMORY_PER_JOB, variables)


def libraries(folder: Path, extension: str) -> list[Path]:
    return sorted(folder.glob(f"{extension}.*so"))


def build_extensions(cmake: Project, extensions: list[str], prefix: Path) -> None:
    """The linker lets an extension refer to a function that nothing defines, so each one is loaded too."""
    cmake.compile(extensions)
    search = {"LD_LIBRARY_PATH": f"{SITE}/torch/lib:{CUDA_HOME}/lib64"}
    for library in (path for name in extensions for path in libraries(cmake.build, name)):
        command = [
            sys.executable,
            "-I",
            "-c",
            _LOAD,
            f"{CUDA_HOME}/lib64/stubs/driver.link-only",
            str(library),
        ]
        done = subprocess.run(command, env=os.environ | search, capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().removeprefix(f"{library}: ") or f"status {done.returncode}"
            raise ToolError(
                f"{library.name} was compiled, but does not load: {cause}",
                "define what it lacks, and list each new source file in CMakeLists.txt",
                code="compile-failed",
            )
    cmake.install(extensions, prefix)
