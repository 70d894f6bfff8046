"""Writes the last layer into /out: our tools and hooks, pip, image.json, vLLM's examples and tools/rootfs."""

import json
import os
import shutil
from pathlib import Path

from vllm_tools.common import SHIPPED
from vllm_tools.common.bytecode import compile_files
from vllm_tools.common.record import SITE
from vllm_tools.image.install import system_python
from vllm_tools.image.install.guard import setup
from vllm_tools.image.start import key_middleware
from vllm_tools.image.start.system import EXAMPLES
from vllm_tools.spec.facts import IMAGE_JSON
from vllm_tools.spec.platform import PYTHON_VERSION
from vllm_tools.steps import OUT, STEP

SOURCE = Path("/source")
MODEL_INFOS = Path("/model-infos")
CUDA_HOME = Path("/usr/local/cuda")


def _out(path: Path | str) -> Path:
    target = OUT / Path(path).relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _copy(source: Path | str, target: Path | str) -> None:
    content = Path(source).read_bytes()
    Path(target).write_bytes(content)
    Path(target).chmod(0o755 if content.startswith(b"#!") else 0o644)


def _link_cuda(arch: str) -> None:
    # fastsafetensors and tilelang open this by its bare name. The rest of its folder stays off the loader's path.
    _out("/usr/lib/libcudart.so").symlink_to(CUDA_HOME / "lib64/libcudart.so")
    # NVIDIA's toolkit keeps its files here, and calls an Arm server "sbsa".
    target = CUDA_HOME / f"targets/{arch.replace('aarch64', 'sbsa')}-linux"
    _out(target / "include").symlink_to("../../include")
    _out(target / "lib").symlink_to("../../lib64")


def main() -> None:
    home = IMAGE_JSON.parent
    folders = {
        STEP / "rootfs": Path("/"),
        STEP / "bin": home / "bin",
        **{STEP / name: home / name for name in SHIPPED},
        SOURCE / "examples": Path(EXAMPLES),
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
    if facts["device"] == "cuda":
        _link_cuda(facts["arch"])
    _out("/workspace").chmod(0o775)
    # The wheelhouse may have brought a pip already.
    (setup.add_hook if any(SITE.glob("pip-*.dist-info")) else setup.install)(OUT)
    system_python.install(OUT)
    compile_files(_out(home).rglob("*.py"))
    # A reproducible build resets only recent times, so the checkout's own must not stay.
    for path in (OUT, *OUT.rglob("*")):
        os.utime(path, follow_symlinks=False)
