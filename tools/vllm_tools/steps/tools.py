"""Writes the last layer into /out: our tools, pip, image.json, vLLM's examples and the files of tools/rootfs."""

import json
import os
import shutil
from pathlib import Path

from vllm_tools.common import SHIPPED
from vllm_tools.common.bytecode import compile_files
from vllm_tools.common.record import SITE
from vllm_tools.image.install.guard import setup
from vllm_tools.image.start import key_middleware
from vllm_tools.spec.facts import IMAGE_JSON
from vllm_tools.spec.platform import PYTHON_VERSION
from vllm_tools.steps import OUT, STEP

SOURCE = Path("/source")
MODEL_INFOS = Path("/model-infos")
# Where the official images have vLLM's chat templates and scripts.
EXAMPLES = Path("/vllm-workspace/examples")
# fastsafetensors and tilelang open this by its bare name. The rest of its folder stays off the loader's path.
CUDA_RUNTIME = Path("/usr/local/cuda/lib64/libcudart.so")


def _out(path: Path | str) -> Path:
    target = OUT / Path(path).relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _copy(source: Path | str, target: Path | str) -> None:
    content = Path(source).read_bytes()
    Path(target).write_bytes(content)
    Path(target).chmod(0o755 if content.startswith(b"#!") else 0o644)


def main() -> None:
    home = IMAGE_JSON.parent
    folders = {
        STEP / "rootfs": Path("/"),
        STEP / "bin": home / "bin",
        **{STEP / name: home / name for name in SHIPPED},
        SOURCE / "examples": EXAMPLES,
    }
    if MODEL_INFOS.is_dir():
        folders[MODEL_INFOS] = home / "modelinfos"
    for source, target in folders.items():
        shutil.copytree(source, _out(target), copy_function=_copy, dirs_exist_ok=True)
    for name in ("strip_pins.py", "vllm_tools/__init__.py"):
        _copy(STEP / name, _out(home / name))
    facts = json.loads((STEP / "image.json").read_text())
    facts["patches"] = json.loads((SOURCE / "patches.json").read_text())
    _out(IMAGE_JSON).write_text(json.dumps(facts, indent=1) + "\n")
    _out("/workspace/examples").symlink_to(EXAMPLES)
    _out(f"/etc/python{PYTHON_VERSION}/sitecustomize.py").symlink_to(
        home / "vllm_tools/image/start/sitecustomize.py"
    )
    _out(SITE / f"{key_middleware.MODULE}.py").symlink_to(home / "vllm_tools/image/start/key_middleware.py")
    if CUDA_RUNTIME.exists():
        _out(Path("/usr/lib", CUDA_RUNTIME.name)).symlink_to(CUDA_RUNTIME)
    _out("/workspace").chmod(0o775)
    # The wheelhouse may have brought a pip already.
    (setup.add_hook if any(SITE.glob("pip-*.dist-info")) else setup.install)(OUT)
    compile_files(_out(home).rglob("*.py"))
    # A reproducible build resets only recent times, so the checkout's own must not stay.
    for path in (OUT, *OUT.rglob("*")):
        os.utime(path, follow_symlinks=False)
