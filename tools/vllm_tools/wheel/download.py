"""Puts the release's unpacked sdist, or its wheel, into /out: python -m vllm_tools.wheel.download sdist|wheel"""

import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import parse_wheel_filename

from vllm_tools import errors
from vllm_tools.build import index, network
from vllm_tools.plan.wheelhouse import fit
from vllm_tools.wheel import OUT, SLICE, read_slice


def best_wheel(filenames: Iterable[str], project: str, version: str, arch: str) -> str | None:
    ranked = [(rank, name) for name in filenames if (rank := fit(name, arch)) is not None]
    wanted = (project, version)
    return next(
        (name for _, name in sorted(ranked) if tuple(map(str, parse_wheel_filename(name)[:2])) == wanted),
        None,
    )


def _from_pypi(file: dict[str, str], folder: Path) -> Path:
    return index.download(
        index.find_file(index.pypi_index(), "vllm", file["filename"]), folder, file["sha256"]
    )


def _sdist(plan: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(_from_pypi(plan, Path(scratch))) as archive:
        archive.extractall(scratch, filter="data")
        shutil.move(Path(scratch, plan["filename"].removesuffix(".tar.gz")), OUT)


def _wheel(plan: dict[str, str]) -> None:
    if plan["origin"] == "wheelhouse":
        shutil.copytree(SLICE / "wheels", OUT)
    elif plan["origin"] == "pypi":
        _from_pypi(plan, OUT)
    else:
        files = index.list_files(plan["url"], "vllm")
        if not (name := best_wheel(files, "vllm", plan["version"], plan["arch"])):
            raise errors.ToolError(
                f"{plan['url']} has no wheel of vllm {plan['version']} for {plan['arch']}",
                "check VLLM_INDEX, or put a vLLM wheel in the wheelhouse",
            )
        index.download(files[name], OUT, None)


def main() -> None:
    network.configure()
    {"sdist": _sdist, "wheel": _wheel}[sys.argv[1]](read_slice())


if __name__ == "__main__":
    errors.run(main)
