"""Compile vLLM's CPU extensions from SOURCE, and put them into PREFIX/vllm."""

import argparse
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from vllm_tools import errors
from vllm_tools.kernels import EXTENSIONS, native_isa

ONEDNN = Path("/opt/onednn")
MEMORY_PER_JOB = 3 << 30
CCACHE = {
    "CCACHE_DEPEND": "1",
    "CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_ctime,include_file_mtime",
}


def _jobs() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(
        os.environ.get("MAX_JOBS") or max(1, min(len(os.sched_getaffinity(0)), memory // MEMORY_PER_JOB))
    )


def _cmake(*arguments: str | Path, **variables: str) -> None:
    if subprocess.run(["cmake", *map(str, arguments)], env=CCACHE | dict(os.environ) | variables).returncode:
        raise errors.ToolError(
            "vLLM's CPU kernels did not compile", "see the first error above", code="compile-failed"
        )


def compile_kernels(source: Path, build: Path, prefix: Path, isas: list[str], library_path: str) -> None:
    settings = {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_PYTHON_EXECUTABLE": sys.executable,
        "Torch_DIR": Path(__file__).parent,
        "TORCH_INSTALL_PREFIX": Path(sysconfig.get_path("purelib"), "torch"),
        "FETCHCONTENT_BASE_DIR": build / "deps",
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_INSTALL_RPATH": library_path,
        "CMAKE_BUILD_TYPE": "RelWithDebInfo",
        # vLLM's own optimisation level, without the debug data.
        "CMAKE_CXX_FLAGS_RELWITHDEBINFO": "-O2 -DNDEBUG",
    }
    targets = ["spinloop", "fs_io_C"]
    if platform.machine() == "x86_64":
        settings["FETCHCONTENT_SOURCE_DIR_ONEDNN"] = ONEDNN
        targets += [EXTENSIONS[isa] for isa in isas]
    else:
        targets.append("_C")
    _cmake("-S", source, "-B", build, "-G", "Ninja", *(f"-D{key}={value}" for key, value in settings.items()))
    with tempfile.NamedTemporaryFile("r") as log:
        _cmake("--build", build, "--parallel", str(_jobs()), "--target", *targets, CCACHE_STATSLOG=log.name)
        outcomes = log.read().splitlines()
    asked = sum(line.startswith("#") for line in outcomes)
    print(
        f"Compiled {asked - outcomes.count('direct_cache_hit')} of {asked} files; ccache had the rest.",
        flush=True,
    )
    for target in targets:
        _cmake("--install", build, "--prefix", prefix, "--component", target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--prefix", type=Path, required=True)
    parser.add_argument("--isa", nargs="+", choices=EXTENSIONS, help="default: the one for this CPU")
    parser.add_argument("--library-path", default=str(ONEDNN / "lib"), help="where libdnnl is at run time")
    options = parser.parse_args()
    if not (options.source / "CMakeLists.txt").is_file():
        raise errors.ToolError(
            f"{options.source} is not a vLLM source tree", "mount a checkout there", code="bad-source"
        )
    isas = options.isa or [native_isa(Path("/proc/cpuinfo").read_text())]
    compile_kernels(options.source, options.build, options.prefix, isas, options.library_path)


if __name__ == "__main__":
    errors.run(main)
