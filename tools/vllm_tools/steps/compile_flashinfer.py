"""Writes the layer of FlashInfer's modules into /out, for each GPU that the plan names. It needs no GPU."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from vllm_tools.common.bytecode import compile_files
from vllm_tools.common.gpu import flashinfer, jobs
from vllm_tools.common.gpu.flashinfer import modules
from vllm_tools.common.record import SITE
from vllm_tools.image.start.system import System
from vllm_tools.spec import errors
from vllm_tools.spec.gpus import Target
from vllm_tools.steps import OUT, STEP, read_slice

PROVIDER = "flashinfer_jit_cache"
CACHE = Path("/modules")
_SOURCES = r"flashinfer|apache.tvm.ffi|nvidia.(cuda|nvvm)|torch$"
# These modules do not use CUTLASS's GEMMs, and so need less than those which may be compiled at run time.
BYTES_PER_JOB = 3 << 30

# Fails unless FlashInfer would load each module in the folder that is given, on a GPU of that target.
_FOUND = """
import pathlib, sys
from flashinfer.jit import env
sys.exit(any(env.get_aot_path(each.name).parent != each for each in pathlib.Path(sys.argv[1]).iterdir()))
"""


def _python(target: Target, path: Path, *arguments: str | Path) -> bool:
    with tempfile.TemporaryDirectory() as workspace:
        environment = os.environ | {
            "CUDA_HOME": "/usr/local/cuda",
            "FLASHINFER_CUDA_ARCH_LIST": str(target),
            "FLASHINFER_WORKSPACE_BASE": workspace,
            "PYTHONPATH": str(path),
            jobs.VARIABLE: str(jobs.fitting(System(), BYTES_PER_JOB, reserved=0)),
        }
        return subprocess.run([sys.executable, "-B", *arguments], env=environment).returncode == 0


def write_provider(provider: Path, out: Path, version: str) -> Path:
    """Returns the folder that it looks in."""
    home = out / flashinfer.HOME.lstrip("/")
    home.mkdir(parents=True)
    (home / "VERSION").write_text(version + "\n")
    shutil.copyfile(provider, home / f"{PROVIDER}.py")
    site = out / SITE.relative_to("/")
    site.mkdir(parents=True)
    (site / "vllm-images-flashinfer.pth").write_text(flashinfer.HOME + "\n")
    return home


def check_found(target: Target, home: Path) -> None:
    if not _python(target, home, "-c", _FOUND, home / target.sm):
        raise errors.ToolError(
            f"this FlashInfer does not find the modules that were compiled for {target}",
            "give --gpu none, or use the FlashInfer of a locked release",
            code="compile-failed",
        )


def _inputs() -> str:
    """A digest of what the modules are made from. A new version of any other package leaves it alone."""
    records = [
        each.read_text("RECORD") or "" for each in metadata.distributions() if re.match(_SOURCES, each.name)
    ]
    compiler = subprocess.run(["g++", "--version"], capture_output=True, text=True, check=True).stdout
    recipes = Path(modules.__file__).read_text("utf-8")
    return hashlib.sha256("".join([*sorted(records), compiler, recipes]).encode()).hexdigest()


def _compiled(target: Target, which: str, inputs: str) -> Path:
    if (folder := CACHE / f"{inputs}-{target.sm}-{which}").is_dir():
        return folder
    with tempfile.TemporaryDirectory(dir=CACHE) as unfinished:
        if not _python(target, STEP, "-m", modules.__name__, made := Path(unfinished, "modules"), which):
            raise errors.ToolError(
                f"FlashInfer's modules could not be compiled for {target}",
                "see the compiler's message above; if it was killed, give the engine more memory",
                code="compile-failed",
            )
        return made.rename(folder)


def main() -> None:
    OUT.mkdir()
    if not (targets := {Target(*fields): whole for fields, whole in read_slice()["targets"]}):
        return
    home = write_provider(STEP / "provider.py", OUT, metadata.version("flashinfer-python"))
    inputs = _inputs()
    for target, whole in targets.items():
        shutil.copytree(_compiled(target, "all" if whole else "sampler", inputs), home / target.sm)
        check_found(target, home)
    compile_files(home.glob("*.py"))
