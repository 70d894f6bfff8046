"""Copies the forward-compatibility libraries of the `cuda-compat` context."""

import re
import shutil
import subprocess
from pathlib import Path

from vllm_tools.common.gpu.compat import FOLDER
from vllm_tools.spec import errors
from vllm_tools.spec.gpus import CUDA, dotted

REQUIRED = ("libcuda.so.1", "libnvidia-ptxjitcompiler.so.1")


def _refusal(cause: str) -> errors.ToolError:
    fix = "give a folder with one unpacked cuda-compat package for the image's architecture, as docs/cuda.md shows"
    return errors.ToolError(f"the cuda-compat folder {cause}", fix, code="bad-cuda-compat")


def _libraries(folder: Path, pattern: str) -> list[Path]:
    """Links are left out, because they may lead out of the context or be lost in a copy."""
    found = (path for path in folder.glob(pattern) if re.search(r"\.so(\.\d+)+$", path.name))
    return sorted(path for path in found if path.is_file() and not path.is_symlink())


def install(context: Path, root: Path) -> None:
    """The libraries may lie at any depth, as they do in an unpacked .deb or a conda environment."""
    folders = sorted({path.parent for path in _libraries(context, "**/libcuda.so.*")})
    if len(folders) != 1:
        places = ", ".join(str(each.relative_to(context)) for each in folders)
        raise _refusal(f"has several drivers, in {places}" if folders else "has no libcuda.so.VERSION")
    (target := root / FOLDER.format(dotted(CUDA)).lstrip("/")).mkdir(parents=True)
    for library in _libraries(folders[0], "lib*"):
        shutil.copyfile(library, target / library.name)
    # This links each library under the name that programs ask for.
    subprocess.run(["/sbin/ldconfig", "-n", target], check=True)
    if missing := [name for name in REQUIRED if not (target / name).exists()]:
        raise _refusal(f"has no usable {' or '.join(missing)}")
