"""Which files of the source tree a compiled file reads. It follows every #include, whatever #if surrounds it."""

import os
import re
from collections.abc import Collection
from functools import cache
from itertools import pairwise
from pathlib import Path

from vllm_tools.common.kernels.cmake import Unit

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)[">]', re.MULTILINE)


@cache
def _named_in(file: Path) -> list[str]:
    return _INCLUDE.findall(file.read_text(errors="replace")) if file.is_file() else []


def files_read(unit: Unit, source: Path, removed: Collection[Path] = ()) -> set[Path]:
    """A file in `removed` counts as read if a line still asks for it."""
    searched = [Path(word[2:]) for word in unit.command if word.startswith(f"-I{source}")]
    forced = [Path(name) for flag, name in pairwise(unit.command) if flag == "-include"]
    waiting = [unit.file, *forced]
    found = set(waiting)
    while waiting:
        file = waiting.pop()
        candidates = {
            Path(os.path.normpath(folder / name))
            for name in _named_in(file)
            for folder in (file.parent, *searched)
        }
        new = {path for path in candidates - found if path.is_file() or path in removed}
        found |= new
        waiting += new
    return found
