"""Puts pip and its guard into the image's last layer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from vllm_tools.common import VENV
from vllm_tools.common.bytecode import compile_files
from vllm_tools.image.install.guard import Target
from vllm_tools.spec.requirements import Pin
from vllm_tools.spec.wheels import pip_wheel, sha256

HOOK = "_vllm_images_guard"
RECEIPT = "pip.txt"


def install(root: Path, wheel: Path | None = None, venv: Path = VENV) -> Pin:
    """Install Debian's wheel of pip for `venv`, under `root`, which stands for /."""
    wheel = wheel or Path(pip_wheel()[0])
    pin = Pin("pip", wheel.name.split("-")[1], (sha256(wheel),))
    target = Target(root)
    command = ["uv", "pip", "install", "--quiet", "--no-config", "--no-cache", "--no-index", "--no-deps"]
    subprocess.run(
        [*command, "--link-mode=copy", "--python", venv / "bin/python", "--prefix", target.venv, wheel],
        env=os.environ | {"UV_NO_INSTALLER_METADATA": "1"},
        check=True,
    )
    (target.venv / ".lock").unlink(missing_ok=True)
    add_hook(root)
    compile_files([*(target.site / "pip").rglob("*.py"), target.site / f"{HOOK}.py"])
    target.lock.mkdir(parents=True, exist_ok=True)
    (target.lock / RECEIPT).write_text(f"{pin.line()}\n")
    return pin


def add_hook(root: Path) -> None:
    """The guard alone, for an image whose locks bring their own pip."""
    site = root / f"opt/venv/lib/python3.{sys.version_info.minor}/site-packages"
    site.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(Path(__file__).with_name("hook.py"), site / f"{HOOK}.py")
    (site / "vllm-images-guard.pth").write_text(f"import {HOOK}; {HOOK}.add_finder()\n")
