"""Builds a wheel in /out from each sdist and folder, with no network, on its own locked build tools."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from vllm_tools.common import VENV
from vllm_tools.spec import errors
from vllm_tools.spec.wheels import wheel_pin
from vllm_tools.steps import FILES, OUT, PINS, STEP, read_slice
from vllm_tools.steps.install import install_debian, uv_install


def _build(name: str, scratch: Path) -> None:
    """The tools come first on Python's path. The image's own packages, such as torch, stay importable."""
    tools = scratch / "tools"
    if wheels := sorted((STEP / name / "tools" / FILES).glob("*")):
        uv_install("--target", tools, *wheels)
    (source,) = (STEP / name / "source" / FILES).iterdir()
    if source.is_dir():
        source = shutil.copytree(source, scratch / source.name)
    path = os.pathsep.join([str(tools / "bin"), os.environ["PATH"]])
    # An equal wheel from an equal source keeps the last layers in the cache.
    environment = os.environ | {"PYTHONPATH": str(tools), "PATH": path, "SOURCE_DATE_EPOCH": "315532800"}
    command = ["uv", "build", "--wheel", "--no-build-isolation", "--no-config", "--offline", "--no-cache"]
    command += ["--no-create-gitignore", f"--python={VENV}/bin/python", f"--out-dir={OUT / FILES}"]
    command.append(str(source))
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
        install_debian(Path("/debian"))
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            _build(name, Path(scratch))
    (OUT / f"built-{PINS}").write_text(
        "".join(f"{wheel_pin(path).line()}\n" for path in OUT.glob(f"{FILES}/*"))
    )
