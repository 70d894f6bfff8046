"""Reading requirement files: vLLM's, our inputs, and locks."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from strip_pins import encoding_of
from vllm_images.errors import UserError

from .model import PYTHON, Pin, Pins

_COMMENT = re.compile(r"(^|\s)#.*")
_HASH = re.compile(r"\s--hash[= ]sha256:([0-9a-f]{64})")
_INCLUDE = re.compile(r"(?:-r\s*|--requirement[=\s]+)(.+)")
# Every lock comes from one index, so options that choose others are passed over.
_INDEX_OPTION = re.compile(r"(-i|-f|--(extra-)?index-url|--find-links|--trusted-host|--pre)\b")


@dataclass(frozen=True)
class Entry:
    requirement: Requirement
    hashes: frozenset[str]

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)

    @property
    def pinned(self) -> str | None:
        return next((spec.version for spec in self.requirement.specifier if spec.operator == "=="), None)

    def applies_to(self, arch: str) -> bool:
        marker = self.requirement.marker
        return marker is None or marker.evaluate(
            {
                "implementation_name": "cpython",
                "os_name": "posix",
                "platform_machine": arch,
                "platform_python_implementation": "CPython",
                "platform_system": "Linux",
                "python_full_version": f"{PYTHON}.0",
                "python_version": PYTHON,
                "sys_platform": "linux",
            }
        )


def _lines(name: str, data: bytes) -> Iterator[tuple[int, str]]:
    """Logical lines without comments, each with the number of its first line."""
    try:
        text = data.decode(encoding_of(data))
    except (LookupError, UnicodeError):
        raise UserError(f"{name} cannot be decoded as text.", "Save it as UTF-8.") from None
    start, joined = 1, ""
    for number, raw in enumerate([*text.splitlines(), ""], 1):
        line = _COMMENT.sub("", raw).rstrip()
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield start, joined.strip()
            start, joined = number + 1, ""


def read(files: Mapping[str, bytes], name: str, parents: tuple[str, ...] = ()) -> list[Entry]:
    """The entries of `files[name]` and of the files that it includes."""
    if name in parents:
        raise UserError(f"{name} includes itself: {' -> '.join([*parents, name])}.", "Remove one -r line.")
    if name not in files:
        wanted = f", which {parents[-1]} includes," if parents else ""
        raise UserError(
            f"{name}{wanted} is missing.",
            "Restore the file, or lock a release that has it (0.33.0 or later).",
        )
    entries = []
    for number, line in _lines(name, files[name]):
        if include := _INCLUDE.fullmatch(line):
            included = posixpath.normpath(posixpath.join(posixpath.dirname(name), include[1]))
            entries += read(files, included, (*parents, name))
        elif not _INDEX_OPTION.match(line):
            try:
                entries.append(Entry(Requirement(_HASH.sub("", line)), frozenset(_HASH.findall(line))))
            except InvalidRequirement:
                raise UserError(
                    f"{name}, line {number}, is not a requirement that can be locked.",
                    "Write it as NAME or NAME==VERSION. For a path or -e, use --wheelhouse.",
                ) from None
    return entries


def pins(entries: list[Entry], arch: str) -> Pins:
    """The exact pins among `entries` that hold on `arch`."""
    return {e.name: Pin(e.pinned, hashes=e.hashes) for e in entries if e.pinned and e.applies_to(arch)}
