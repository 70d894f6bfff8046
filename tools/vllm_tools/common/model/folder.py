"""A model that is given as a folder."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from vllm_tools.common.model.contents import verify
from vllm_tools.common.model.selection import select
from vllm_tools.common.model.wanted import Wanted

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def _dockerignore(folder: Path) -> Iterator[tuple[re.Pattern[str], bool]]:
    """Each rule, and whether it keeps what it matches. Docker applies them to a folder that it is given itself."""
    file = folder / ".dockerignore"
    for line in file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else ():
        if line.strip() and not line.startswith("#"):
            glob = posixpath.normpath(line.strip().removeprefix("!").strip()).lstrip("/")
            pieces = re.findall(r"\*\*/?|\[\^?\w[\w-]*\]|.", glob)
            pattern = "".join(_WILDCARDS.get(each, each if each[1:] else re.escape(each)) for each in pieces)
            yield re.compile(f"{pattern}(/.*)?"), line.strip().startswith("!")


def all_files(folder: Path) -> list[str]:
    names: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        # A link to a folder above would lead in a circle.
        folders[:] = [
            name for name in folders if name[0] != "." and not here.is_relative_to((here / name).resolve())
        ]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in files]
    rules = list(_dockerignore(folder))[::-1]
    return [name for name in names if next((keeps for rule, keeps in rules if rule.fullmatch(name)), True)]


def chosen_files(folder: Path, want: Wanted) -> list[str]:
    """Refuses a model that is damaged, or is not whole."""

    @cache
    def locate(name: str) -> Path:
        verify(name, folder / name)
        return folder / name

    chosen = select(all_files(folder), locate, want, is_repository=False)
    for name in chosen:
        locate(name)
    return chosen
