"""Which extensions a change touches. The largest takes hours, so one that would come out the same is left alone."""

import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from vllm_tools.common.kernels.cmake import Project
from vllm_tools.common.kernels.cuda.project import project
from vllm_tools.common.kernels.includes import files_read
from vllm_tools.common.wheel import tree
from vllm_tools.spec.gpus import Target

_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl")


class Touched(NamedTuple):
    extensions: list[str]
    unused: list[str]
    """Changed sources and headers that no extension reads on these GPUs."""


def _reads(cmake: Project, extension: str, removed: Collection[Path] = ()) -> set[Path]:
    return {path for unit in cmake.units([extension]) for path in files_read(unit, cmake.source, removed)}


def _inputs(cmake: Project, extension: str) -> tuple[str, set[tuple[str, bytes]]]:
    """All that decides what the extension is."""
    files = {(path.name, path.read_bytes()) for path in _reads(cmake, extension) if path.is_file()}
    return cmake.commands(extension), files


def _differing(cmake: Project, before: Path, gpus: list[Target]) -> list[str]:
    """Only CMake knows what follows from a change to its files or a generator, so the old tree is configured too."""
    print("The build files differ. Configuring the unchanged tree, to compare.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        # The generators write into the tree.
        for name in tree.NATIVE:
            copy = shutil.copytree if (before / name).is_dir() else shutil.copy
            Path(scratch, "source").mkdir(exist_ok=True)
            copy(before / name, Path(scratch, "source", name))
        old = project(Path(scratch, "source"), Path(scratch, "build"), gpus)
        old.configure()
        known = {name: _inputs(old, name) for name in old.extensions()}
    return [name for name in cmake.extensions() if _inputs(cmake, name) != known.get(name)]


def touched(cmake: Project, before: Path, gpus: list[Target], pending: Collection[str] = ()) -> Touched:
    """`cmake` is configured. The installed extensions came from the tree `before`, but without its `pending` files."""
    changed = {
        cmake.source / name
        for name in (*tree.changed_files(before, cmake.source, tree.NATIVE), *pending)
        if tree.affects_kernels(name, "cuda")
    }
    reads = {name: _reads(cmake, name, changed) for name in cmake.extensions()}
    unread = changed.difference(*reads.values())
    differing = [] if all(path.suffix in _COMPILED for path in unread) else _differing(cmake, before, gpus)
    extensions = [name for name, paths in reads.items() if paths & changed or name in differing]
    unused = sorted(
        str(path.relative_to(cmake.source)) for path in unread if path.suffix in _COMPILED and path.is_file()
    )
    if unused:
        print(f"note: no extension reads {tree.listed(unused)} on {', '.join(map(str, gpus))}.", flush=True)
    return Touched(extensions, unused)
