"""Compile vLLM's extensions from SOURCE, and put them into PREFIX/vllm."""

import argparse
import os
from pathlib import Path

from vllm_tools.common.kernels import EXTENSIONS, cpu, native_isa
from vllm_tools.common.kernels.check import check_file
from vllm_tools.common.kernels.cpu import ONEDNN, compile_kernels
from vllm_tools.common.kernels.cuda import in_place
from vllm_tools.spec import errors
from vllm_tools.spec.facts import read_facts

_ONLY_ON = {"isa": "cpu", "gpu": "cuda"}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--prefix", type=Path, required=True)
    parser.add_argument("--check", type=Path, metavar="FILE", help="compile only this source or header")
    on_cpu = parser.add_argument_group("CPU")
    on_cpu.add_argument("--isa", nargs="+", choices=EXTENSIONS, help="default: the one for this CPU")
    on_cpu.add_argument("--library-path", default=str(ONEDNN / "lib"), help="where libdnnl is at run time")
    on_cuda = parser.add_argument_group("CUDA")
    on_cuda.add_argument(
        "--gpu", action="append", default=[], metavar="ARCH", help="default: the last run's, or the image's"
    )
    on_cuda.add_argument("--all", action="store_true", help="compile the unchanged extensions too")
    return parser.parse_args()


def _check(options: argparse.Namespace, device: str) -> None:
    if not (options.source / "CMakeLists.txt").is_file():
        raise errors.ToolError(
            f"{options.source} is not a vLLM source tree", "mount a checkout there", code="bad-source"
        )
    for name, wanted in _ONLY_ON.items():
        if vars(options)[name] and device != wanted:
            cause = f"--{name} does not apply to the {device} image"
            raise errors.ToolError(cause, f"leave it out, or use vllm-dev:{wanted}", code="bad-option")
    if options.check and not options.check.is_file():
        raise errors.ToolError(f"{options.check} is not a file", "check the path", code="bad-option")
    # vLLM's generators write into the source tree.
    for folder in (options.source, options.build):
        if folder.exists() and not os.access(folder, os.W_OK):
            raise errors.ToolError(
                f"{folder} cannot be written by user {os.getuid()}",
                "run as its owner, or mount a checkout of your own, without :ro",
                code="bad-source",
            )


def main() -> None:
    options = _parse()
    facts = read_facts()
    device = facts.device if facts else "cpu"
    _check(options, device)
    source, build, prefix = (path.resolve() for path in (options.source, options.build, options.prefix))
    build.mkdir(parents=True, exist_ok=True)
    if device == "cuda" and options.check:
        in_place.check(source, build, options.gpu, options.check.resolve())
    elif device == "cuda":
        in_place.rebuild(source, build, prefix, options.gpu, options.all)
    else:
        isas = options.isa or [native_isa(Path("/proc/cpuinfo").read_text())]
        if options.check:
            cmake = cpu.project(source, build, options.library_path)
            cmake.configure()
            check_file(cmake, cpu.extensions(cmake, isas), options.check.resolve(), "--isa")
        else:
            compile_kernels(source, build, prefix, isas, options.library_path)


if __name__ == "__main__":
    errors.run(main)
