"""Puts a step's program into its folder, with only the modules that the program imports."""

import json
import shutil
from functools import cache
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from vllm_tools.common import SHIPPED, VENV

TOOLS = Path(__file__).parents[2]
REQUIREMENTS = TOOLS.parent / "requirements"
# These steps import the image's packages. The others run on Debian's Python, which has `packaging` from the start.
_IN_THE_ENVIRONMENT = (
    *("adapters", "add", "compile_cpu", "compile_cuda", "compile_flashinfer"),
    *("cuda_home", "fit_adapters", "inspect_models", "model", "workspace"),
)
# The files and folders of TOOLS that a step reads.
_READS = {
    "compile_flashinfer": ("vllm_tools/common/gpu/flashinfer/provider.py",),
    "download": ("apt/apt.sh",),
    "tools": ("bin", "rootfs", "strip_pins.py", *SHIPPED),
}
_PROGRAM = """#!{python} -IB
import sys
sys.path.insert(0, "/step")
from vllm_tools.spec.errors import run
from vllm_tools.steps.{name} import main
run(main)
"""


@cache
def imported_files(name: str) -> list[Path]:
    """The step's module, those of ours that it imports, and the files beside them that are not Python."""
    finder = ModuleFinder([str(TOOLS)])
    for module in (f"vllm_tools.steps.{name}", "vllm_tools.spec.errors"):
        finder.import_hook(module)
    sources = {Path(vars(found)["__file__"]) for found in finder.modules.values() if vars(found)["__file__"]}
    beside = (path for folder in {path.parent for path in sources} - {TOOLS} for path in folder.iterdir())
    return sorted({*sources, *(path for path in beside if path.is_file() and path.suffix != ".py")})


def copy_tools(folder: Path, *names: str) -> None:
    """A file goes to the top of the folder, and a folder keeps its path."""
    for name in names:
        if (TOOLS / name).is_dir():
            shutil.copytree(TOOLS / name, folder / name)
        else:
            shutil.copy(TOOLS / name, folder)


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_step(name: str, folder: Path, inputs: Any = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    copy_tools(folder, *_READS.get(name, ()))
    for source in imported_files(name):
        target = folder / source.relative_to(TOOLS)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    python = VENV / "bin/python" if name in _IN_THE_ENVIRONMENT else "/usr/bin/python3"
    (folder / name).write_text(_PROGRAM.format(python=python, name=name))
    (folder / name).chmod(0o755)
    if inputs is not None:
        write_json(folder / "slice.json", inputs)
    return folder
