"""Builds a wheel in /out from each sdist and folder, with no network, on its own locked build tools."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from vllm_tools import errors
from vllm_tools.build import OUT, STEP, VENV, read_slice
from vllm_tools.build.debian import install_downloaded
from vllm_tools.build.install import uv_install

SOURCES = Path("/sources")


def _build(name: str, scratch: Path) -> None:
    """The tools come first on Python's path. The image's own packages, such as torch, stay importable."""
    tools = scratch / "tools"
    if wheels := sorted((SOURCES / name / "tools").glob("*")):
        uv_install("--no-index", "--no-cache", "--target", tools, *wheels)
    (source,) = (*(SOURCES / name / "source").glob("*"), *(STEP / "local" / name).glob("*"))
    if source.is_dir():
        source = shutil.copytree(source, scratch / source.name)
    path = os.pathsep.join([str(tools / "bin"), os.environ["PATH"]])
    # An equal wheel from an equal source keeps the last layers in the cache.
    environment = os.environ | {"PYTHONPATH": str(tools), "PATH": path, "SOURCE_DATE_EPOCH": "315532800"}
    command = ["uv", "build", "--wheel", "--no-build-isolation", "--no-config", "--offline", "--no-cache"]
    command += ["--python", str(VENV / "bin/python"), "--out-dir", str(OUT), str(source)]
    done = subprocess.run(
        command, env=environment, cwd=scratch, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        said = "\n".join(f"  {line}" for line in (done.stdout + done.stderr).splitlines()[-25:])
        raise errors.ToolError(
            f"{name} could not be built:\n{said}",
            "in the image file, add a missing Python tool to `build-tools`, or a missing header's package to `apt`, "
            "and run `vllm-images lock`",
            code="package-build-failed",
        )


def main() -> None:
    OUT.mkdir()
    if names := read_slice()["names"]:
        install_downloaded()
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            _build(name, Path(scratch))


if __name__ == "__main__":
    errors.run(main)
