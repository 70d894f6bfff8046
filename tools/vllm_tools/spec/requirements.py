"""The one reader of requirements files: vLLM's, the lock's inputs, the locks, and an image's record of its wheels.

strip_pins.py has its own, because it works alone and must keep every byte of a file.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_tools.errors import ToolError
from vllm_tools.spec.platform import image_environment

_COMMENT = re.compile(r"(^|\s)#.*")
_HASH = re.compile(r"\s--hash[=\s]+sha256:([0-9a-fA-F]+)")
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[=\s]+)(.+)")
# These options choose where files come from, not what is required.
_SOURCE_OPTION = re.compile(
    r"(-i|-f|--((extra-)?index-url|find-links|trusted-host|pre|no-index|(no|only|prefer)-binary|require-hashes))\b"
)


@dataclass(frozen=True)
class Pin:
    """One version of one package, and the SHA-256 digests of the files that may stand for it."""

    name: str
    version: str
    hashes: Collection[str] = ()
    origin: Literal["pypi", "index", "url", "wheelhouse"] = "pypi"
    url: str = ""
    """The index, the file's URL or the wheel's path, depending on `origin`."""
    file: str = ""
    """The file of an image's lock folder that holds it."""
    via: frozenset[str] = frozenset()
    sdist_only: bool = False

    def line(self) -> str:
        return " ".join([f"{self.name}=={self.version}", *(f"--hash=sha256:{each}" for each in self.hashes)])


@dataclass(frozen=True)
class Entry:
    requirement: Requirement
    hashes: frozenset[str]
    where: str = ""

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    @property
    def pinned(self) -> str | None:
        return next((spec.version for spec in self.requirement.specifier if spec.operator == "=="), None)

    def applies_to(self, arch: str) -> bool:
        return applies(self.requirement, arch)


def applies(requirement: Requirement, arch: str) -> bool:
    return requirement.marker is None or requirement.marker.evaluate(image_environment(arch))


def _lines(data: bytes) -> Iterator[tuple[int, str]]:
    """Logical lines without comments, each with the number of its first line."""
    start, joined = 1, ""
    for number, raw in enumerate([*data.decode(json.detect_encoding(data), "replace").splitlines(), ""], 1):
        line = _COMMENT.sub("", raw).rstrip()
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield start, joined.strip()
            start, joined = number + 1, ""


def _unreadable(cause: str, fix: str) -> ToolError:
    return ToolError(cause, fix, code="bad-requirements")


def _entries(load: Callable[[str], bytes], name: str, parents: tuple[str, ...]) -> Iterator[Entry]:
    if name in parents:
        raise _unreadable(f"{name} includes itself: {' -> '.join([*parents, name])}.", "Remove one -r line.")
    try:
        data = load(name)
    except (KeyError, OSError) as error:
        wanted = f", which {parents[-1]} includes," if parents else ""
        raise _unreadable(f"{name}{wanted} is missing or unreadable.", "Restore the file.") from error
    for number, line in _lines(data):
        where = f"{name}, line {number},"
        if include := _INCLUDE.fullmatch(line):
            included = posixpath.normpath(posixpath.join(posixpath.dirname(name), include[1]))
            yield from _entries(load, included, (*parents, name))
        elif not _SOURCE_OPTION.match(line):
            try:
                hashes = frozenset(map(str.lower, _HASH.findall(line)))
                yield Entry(Requirement(_HASH.sub("", line)), hashes, where)
            except InvalidRequirement:
                raise _unreadable(
                    f"{where} is not a requirement that can be locked.",
                    "Write it as NAME or NAME==VERSION, or restore the file if it is a lock. "
                    "For a path or -e, use --wheelhouse.",
                ) from None


def read(files: Mapping[str, bytes], name: str, parents: tuple[str, ...] = ()) -> list[Entry]:
    """The entries of `files[name]` and of the files that it includes."""
    return list(_entries(files.__getitem__, name, parents))


def read_file(path: Path) -> list[Entry]:
    return list(_entries(lambda name: Path(name).read_bytes(), path.as_posix(), ()))


def _pin(entry: Entry, file: str = "", hashed: bool = False) -> Pin:
    if not entry.pinned or (hashed and not entry.hashes):
        raise ToolError(
            f"{entry.where} is not a {'hashed ' if hashed else ''}pin: {entry.name}",
            "locks are generated: restore the file, or run `vllm-images lock RELEASE`",
            code="bad-lock",
        )
    return Pin(entry.name, entry.pinned, tuple(sorted(entry.hashes)), file=file)


def read_lock(path: Path, arch: str) -> dict[str, Pin]:
    """The pins of a generated lock that hold on `arch`."""
    pins = [(entry, _pin(entry, hashed=True)) for entry in read_file(path)]
    return {pin.name: pin for entry, pin in pins if entry.applies_to(arch)}


def read_receipts(*paths: Path) -> list[Pin]:
    """What install steps have recorded in these files of an image's lock folder."""
    return [_pin(entry, path.name) for path in paths for entry in read_file(path)]
