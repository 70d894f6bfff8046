"""The one reader of requirements files: vLLM's, an image file's, the locks, and an image's record of its wheels.

strip_pins.py has its own, because it works alone and must keep every byte of a file.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_tools.spec import secrets
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import MAX_BYTES, read_bytes, refuse_conflict
from vllm_tools.spec.platform import image_environment

# For a file with all that it includes. Real ones have a few thousand lines at most.
MAX_LINES, MAX_DEPTH = 20_000, 50
_MAX_LENGTH = 8192  # Of a line without its hashes.
_COMMENT = re.compile(r"(^|\s)#.*")
_HASH = re.compile(r"\s--hash[=\s]+(?:sha256:|(?=\w+:))((?:\w+:)?[0-9a-fA-F]+)")
_INCLUDE = re.compile(r"(?:-[rc]\s*|--(?:requirement|constraint)[=\s]+)(.+)")
# pip takes any abbreviation of --index-url, --extra-index-url, --find-links, --no-index and --pypi-url.
_INDEX_OPTION = re.compile(r"(?<!\S)(-[if]|--(i|ex|f|no-i|py))")
# These options choose where files come from, not what is required.
_SOURCE_OPTION = re.compile(
    r"(-i|-f|--((extra-)?index-url|find-links|trusted-host|pre|no-index|(no|only|prefer)-binary|require-hashes))\b"
)


@dataclass(frozen=True)
class Pin:
    """One version of one package, and the digests of the files that may stand for it."""

    name: str
    version: str
    hashes: Collection[str] = ()
    """SHA-256, unless one starts with another algorithm, as in `sha512:`. Only `vllm-add` records those."""
    origin: Literal["pypi", "index", "url", "wheelhouse"] = "pypi"
    url: str = ""
    """The index, the file's URL or the wheel's path, depending on `origin`."""
    file: str = ""
    """The file of an image's lock folder that holds it."""
    via: frozenset[str] = frozenset()
    sdist_only: bool = False

    def line(self) -> str:
        named = (each if ":" in each else f"sha256:{each}" for each in self.hashes)
        return " --hash=".join([f"{self.name}=={self.version}", *named])


@dataclass(frozen=True)
class Entry:
    requirement: Requirement
    hashes: frozenset[str]
    where: str = ""
    constraint: bool = False
    """It comes from a -c file, so it limits a version and asks for no package."""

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


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments, and each with the number of its first line."""
    start, joined = 1, ""
    for number, raw in enumerate([*text.splitlines(), ""], 1):
        line = _COMMENT.sub("", raw).rstrip()
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield start, joined.strip()
            start, joined = number + 1, ""


def _unreadable(cause: str, fix: str) -> ToolError:
    return ToolError(cause, fix, code="bad-requirements")


def too_much(name: Path | str) -> ToolError:
    return _unreadable(
        f"{name} is too long, or its includes are nested too deeply.", "Check that it is a requirements file."
    )


def parse_entry(line: str, where: str) -> Entry:
    try:
        return Entry(Requirement(_HASH.sub("", line)), frozenset(map(str.lower, _HASH.findall(line))), where)
    except (InvalidRequirement, RecursionError):
        raise _unreadable(
            f"{where} is not a requirement that can be locked.",
            "Write it as NAME or NAME==VERSION, or restore the file if it is a lock. "
            "A path or an -e line goes in the image file's `packages`, or its wheel in --wheelhouse.",
        ) from None


def _check_users_line(line: str, where: str) -> None:
    if line.startswith("-") and _INDEX_OPTION.search(line):
        raise ToolError(
            f"{where} names an index of its own, and a lock has one index for every package.",
            "Remove that line, and set PYPI_INDEX to an index that has them all. Or give the wheel's URL.",
            code="bad-image-file",
        )
    if secrets.is_secret("", line):
        raise secrets.refusal(where, "Move them to ~/.netrc.")


@dataclass
class _Reader:
    load: Callable[[str], bytes]
    is_users: bool = False
    lines: int = 0
    size: int = 0

    def _logical_lines(self, name: str, parents: tuple[str, ...]) -> Iterator[tuple[int, str]]:
        if name in parents:
            cause = f"{name} includes itself: {' -> '.join([*parents, name])}."
            raise _unreadable(cause, "Remove one -r line.")
        try:
            data = self.load(name)
        except (KeyError, OSError, ValueError) as error:
            wanted = f", which {parents[-1]} includes," if parents else ""
            raise _unreadable(f"{name}{wanted} is missing or unreadable.", "Restore the file.") from error
        text = data.decode(json.detect_encoding(data), "replace")
        refuse_conflict(text, name, "bad-requirements")
        self.size += len(text)
        if len(parents) > MAX_DEPTH or self.size > MAX_BYTES:
            raise too_much((*parents, name)[0])
        for number, line in logical_lines(text):
            self.lines += 1
            if self.lines > MAX_LINES or len(_HASH.sub("", line)) > _MAX_LENGTH:
                raise too_much((*parents, name)[0])
            yield number, line

    def entries(self, name: str, parents: tuple[str, ...] = ()) -> Iterator[Entry]:
        for number, line in self._logical_lines(name, parents):
            where = f"{name}, line {number},"
            if self.is_users:
                _check_users_line(_HASH.sub("", line), where)
            include = _INCLUDE.fullmatch(line)
            constrains = line.startswith(("-c", "--c"))
            if include and (self.is_users or not constrains):
                included = posixpath.normpath(posixpath.join(posixpath.dirname(name), include[1]))
                for entry in self.entries(included, (*parents, name)):
                    yield replace(entry, constraint=True) if constrains else entry
            elif not _SOURCE_OPTION.match(line):
                yield parse_entry(line, where)


def read(files: Mapping[str, bytes], name: str) -> list[Entry]:
    """The entries of `files[name]` and of the files that it includes."""
    return list(_Reader(files.__getitem__).entries(name))


def read_file(path: Path, is_users: bool = False) -> list[Entry]:
    """A file that a user's image file names may have -c lines, and may hold neither an index nor a secret."""
    reader = _Reader(lambda name: read_bytes(Path(name), "bad-requirements"), is_users)
    return list(reader.entries(path.as_posix()))


def _bad_lock(cause: str) -> ToolError:
    fix = "locks are generated: restore the file, or run `vllm-images lock RELEASE`"
    return ToolError(cause, fix, code="bad-lock")


def _pin(entry: Entry, file: str = "", hashed: bool = False) -> Pin:
    if not entry.pinned or (hashed and (not entry.hashes or ":" in "".join(entry.hashes))):
        raise _bad_lock(f"{entry.where} is not a {'hashed ' if hashed else ''}pin: {entry.name}")
    return Pin(entry.name, entry.pinned, tuple(sorted(entry.hashes)), file=file)


def read_lock(path: Path, arch: str) -> dict[str, Pin]:
    """The pins of a generated lock that hold on `arch`."""
    pins: dict[str, Pin] = {}
    for entry in read_file(path):
        pin = _pin(entry, hashed=True)
        if entry.applies_to(arch) and pins.setdefault(pin.name, pin) != pin:
            raise _bad_lock(f"{entry.where} pins {pin.name} a second time")
    return pins


def read_receipts(*paths: Path) -> list[Pin]:
    """What install steps have recorded in these files of an image's lock folder."""
    return [_pin(entry, path.name) for path in paths for entry in read_file(path)]


def read_image_lock(folder: Path) -> list[Pin]:
    """Every pin of every install step. Empty in an image that this project did not build."""
    return read_receipts(*sorted(folder.glob("*.txt")))
