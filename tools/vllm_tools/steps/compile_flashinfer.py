"""Writes the layer of FlashInfer's modules into /out, for each GPU that the plan names. It needs no GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata, util
from pathlib import Path

from vllm_tools.common.bytecode import compile_files
from vllm_tools.common.gpu import flashinfer, jobs
from vllm_tools.common.gpu.flashinfer import modules
from vllm_tools.common.record import SITE
from vllm_tools.image.start.system import System
from vllm_tools.spec import errors
from vllm_tools.spec.gpus import Target, gpu_named
from vllm_tools.steps import OUT, STEP, read_slice

PROVIDER = "flashinfer_jit_cache"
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
            "leave out --gpu, or use the FlashInfer of a locked release",
            code="compile-failed",
        )


def main() -> None:
    OUT.mkdir()
    if not (targets := [gpu_named(name) for name in read_slice()["targets"]]):
        return
    if not util.find_spec("flashinfer"):
        raise errors.ToolError(
            "--gpu compiles FlashInfer's modules, and the lock has no flashinfer-python",
            "leave out --gpu",
            code="conflicting-options",
        )
    home = write_provider(STEP / "provider.py", OUT, metadata.version("flashinfer-python"))
    for target in targets:
        if not _python(target, STEP, "-m", modules.__name__, home / target.sm):
            raise errors.ToolError(
                f"FlashInfer's modules could not be compiled for {target}",
                "see the compiler's message above; if it was killed, give the engine more memory",
                code="compile-failed",
            )
        check_found(target, home)
    compile_files(home.glob("*.py"))
