"""How vLLM's CMake project is set up for CPUs, and which extensions are wanted of it."""

import platform
import sysconfig
from pathlib import Path

from vllm_tools.common.kernels import EXTENSIONS
from vllm_tools.common.kernels.cmake import Project

ONEDNN = Path("/opt/onednn")
MEMORY_PER_JOB = 3 << 30


def project(source: Path, build: Path, library_path: str) -> Project:
    settings: dict[str, str | Path] = {
        "VLLM_TARGET_DEVICE": "cpu",
        "Torch_DIR": Path(__file__).parent,
        "TORCH_INSTALL_PREFIX": Path(sysconfig.get_path("purelib"), "torch"),
        "CMAKE_INSTALL_RPATH": library_path,
    }
    if platform.machine() == "x86_64":
        settings["FETCHCONTENT_SOURCE_DIR_ONEDNN"] = ONEDNN
    return Project(source, build, settings, MEMORY_PER_JOB)


def extensions(cmake: Project, isas: list[str]) -> list[str]:
    """On Arm the project has those that suit this CPU. vLLM prefers an SVE one to _C, so none may stay old."""
    if platform.machine() == "x86_64":
        kernels = [EXTENSIONS[isa] for isa in isas]
    else:
        kernels = [name for name in cmake.extensions() if name.startswith("_C")]
    return ["spinloop", "fs_io_C", *kernels]


def compile_kernels(source: Path, build: Path, prefix: Path, isas: list[str], library_path: str) -> None:
    cmake = project(source, build, library_path)
    cmake.configure()
    wanted = extensions(cmake, isas)
    cmake.compile(wanted)
    cmake.install(wanted, prefix)
