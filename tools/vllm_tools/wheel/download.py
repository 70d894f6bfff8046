"""Puts the release's unpacked sdist, or its wheel, into /out: python -m vllm_tools.wheel.download sdist|wheel"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from vllm_tools import errors
from vllm_tools.build import OUT, STEP, index, network, read_slice
from vllm_tools.plan.wheelhouse import fitting_wheels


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
        shutil.copytree(STEP / "wheels", OUT)
    elif plan["origin"] == "pypi":
        _from_pypi(plan, OUT)
    else:
        files = index.list_files(plan["url"], "vllm")
        names = [
            name for name in fitting_wheels(files, plan["version"], plan["arch"]) if name.startswith("vllm-")
        ]
        if not names:
            raise errors.ToolError(
                f"{plan['url']} has no wheel of vllm {plan['version']} for {plan['arch']}",
                "check VLLM_INDEX, or put a vLLM wheel in the wheelhouse",
                code="file-missing",
            )
        index.download(files[names[0]], OUT, None)


def main() -> None:
    network.configure()
    {"sdist": _sdist, "wheel": _wheel}[sys.argv[1]](read_slice())


if __name__ == "__main__":
    errors.run(main)
