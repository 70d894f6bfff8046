"""Lets Debian's Python find vLLM and make virtual environments, as the official image's Python does."""

import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from vllm_tools.common.bytecode import compile_files
from vllm_tools.common.record import SITE
from vllm_tools.spec.platform import PYTHON_VERSION

HOOK = "_vllm_images_packages"


def install(root: Path) -> None:
    """Write the files under `root`, which stands for /."""
    local = root / f"usr/local/lib/python{PYTHON_VERSION}/dist-packages"
    copies = {"hook.py": local / f"{HOOK}.py"}
    if not find_spec("ensurepip"):  # The base image may have Debian's.
        copies["ensurepip.py"] = root / sysconfig.get_path("stdlib").lstrip("/") / "ensurepip/__main__.py"
    for name, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(__file__).with_name(name), copy)
    # Editors read the first line, and pip takes what it names off the path of an isolated build.
    (local / "vllm-images.pth").write_text(f"{SITE}\nimport {HOOK}\n")
    compile_files(copies.values())
