"""What the user asked for. uv reads the files itself; this reads what uv's answer leaves out."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

import strip_pins
from vllm_tools.image.install.add import pylock
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import MAX_BYTES, refuse_conflict
from vllm_tools.spec.requirements import MAX_DEPTH, MAX_LINES, too_much
from vllm_tools.spec.secrets import hide

HASH = re.compile(r"--hash[=\s]+(\w+:\w+)")
STDIN = Path("-")


class Wanted(NamedTuple):
    """One requirement whose marker holds on this machine."""

    name: str  # Empty where only a build would tell.
    text: str  # Without its options.
    where: str = ""
    hashes: frozenset[str] = frozenset()
    constraint: bool = False

    @property
    def specifier(self) -> SpecifierSet:
        """A wheel stands for the version in its file name."""
        with suppress(ValueError):
            filename = re.split(r"[#?;\[\s]", unquote(self.text).rpartition("/")[2])[0]
            return SpecifierSet(f"=={parse_wheel_filename(filename)[1]}")
        with suppress(ValueError):
            return Requirement(self.text).specifier
        return SpecifierSet()

    @property
    def exact_version(self) -> str:
        """The version after `==`. A file is another build, whatever its version."""
        return "" if self.is_located else str(self.specifier).removeprefix("==")

    @property
    def is_located(self) -> bool:
        """Whether it is a path or a URL."""
        head = self.text.partition(";")[0].strip()
        return "/" in head or bool(strip_pins.ARCHIVE.search(head))


class Request(NamedTuple):
    requirements: list[str]
    files: list[Path]
    constraints: Sequence[Path] = ()
    upgrade: bool = False
    override: bool = False

    def wanted(self) -> list[Wanted]:
        named = (wanted for text in self.requirements for wanted in parse_argument(text))
        return [*named, *(wanted for line in self._lines() for wanted in _parse(*line))]

    def pinned(self) -> set[str]:
        """The packages that are asked for with `==`."""
        return {each.name for each in self.wanted() if str(each.specifier).startswith("==")}

    def hashes(self) -> dict[str, set[str]]:
        """The hashes that the user's entries for this machine allow. uv's resolver reads past them."""
        found: dict[str, set[str]] = {}
        for wanted in self.wanted():
            if wanted.name and wanted.hashes:
                found[wanted.name] = found.get(wanted.name, set(wanted.hashes)) & wanted.hashes
                if not found[wanted.name]:
                    raise ToolError(
                        f"{wanted.where}: {wanted.name} has no hash in common with an earlier entry",
                        "keep one of the entries, or give them markers that exclude each other",
                    )
        return found

    def has_no_index(self) -> bool:
        return any("--no-index" in line.content.split() for line, _ in self._lines())

    def folder_named(self, location: str) -> str:
        """The URL of a --find-links value. A relative one starts at the file that has it."""
        if "://" in location:
            return location
        files = (line.where.rpartition(":")[0] for line, _ in self._lines() if location in line.content)
        folders = [_folder(Path(file)) / location for file in files]
        return next(filter(Path.exists, folders), Path(location)).resolve().as_uri()

    def _lines(self) -> list[tuple[strip_pins.Line, bool]]:
        lines: list[tuple[strip_pins.Line, bool]] = []
        with _as_tool_errors():
            for file in (*self.files, *self.constraints):
                lines += islice(_lines(file, file not in self.files, ()), MAX_LINES + 1)
                if len(lines) > MAX_LINES:
                    raise too_much(file)
        return lines


def parse_argument(text: str) -> list[Wanted]:
    """Empty for what is no requirement: uv then says what is wrong with it."""
    with suppress(ToolError):
        return _parse(strip_pins.Line(text.strip(), "", 0, 0), False)
    return []


def spool(files: Collection[Path]) -> None:
    """Put a copy in the place of each pipe, such as stdin, because uv reads the files several times."""
    for file in files:
        numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(file))
        if numbered or _is_stdin(file):
            number = int(numbered[1]) if numbered else 0
            with (
                suppress(OSError),  # uv reports a file that cannot be read.
                open(number, "rb", closefd=False) as pipe,
                open(os.memfd_create("requirements"), "wb") as copy,
            ):
                copy.write(pipe.read(strip_pins.MAX_BYTES + 1))  # The reader refuses that much.
                os.dup2(copy.fileno(), number)


def stdin_for(files: Collection[Path]) -> Path:
    """What to open as uv's standard input. Opening the copy again reads it from its start."""
    return Path("/dev/stdin" if any(map(_is_stdin, files)) else os.devnull)


def read_pylock(file: Path) -> list[pylock.Locked] | None:
    """None for a file of another kind."""
    with _as_tool_errors():
        text = _text(file)
    return pylock.read(text, file, _folder(file)) if pylock.is_pylock(text) else None


def pylock_as_requirements(packages: list[pylock.Locked], present: Mapping[str, str], path: Path) -> Path:
    """A package that is `present` is asked for by version, so that the installed build counts."""
    lines = [f"{each.name}=={each.version}" if _is_present(each, present) else each.line for each in packages]
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def _is_present(package: pylock.Locked, present: Mapping[str, str]) -> bool:
    version = present.get(package.name, "")
    return bool(version) and package.version in (version, version.partition("+")[0])


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    try:
        yield
    except strip_pins.Refusal as refusal:
        cause, _, fix = str(refusal).partition("\nFix: ")
        raise ToolError(hide(cause), fix) from None
    except RecursionError:
        raise ToolError("a requirement's marker is nested too deeply", "simplify it") from None


def _is_stdin(file: Path) -> bool:
    return str(file) in ("-", "/dev/stdin")


def _folder(file: Path) -> Path:
    return Path.cwd() if file == STDIN else file.parent


def _text(file: Path, origin: str = "") -> str:
    text = strip_pins.read_source(Path("/dev/stdin") if file == STDIN else file, origin).text
    if len(text) > MAX_BYTES:
        raise too_much(file)
    refuse_conflict(text, file, "bad-requirements")
    return text


def _lines(
    file: Path, constraint: bool, chain: tuple[Path, ...], origin: str = ""
) -> Iterator[tuple[strip_pins.Line, bool]]:
    """Each line of the file and of its includes, and whether it is a constraint."""
    if (real := strip_pins.real_path(file)) in chain:
        raise ToolError(f"{origin}including {file} makes a cycle", "remove this line")
    if len(chain) > MAX_DEPTH:
        raise too_much(chain[0])
    for line in strip_pins.logical_lines(_text(file, origin), file):
        yield line, constraint
        if (target := strip_pins.split_line(line)[2]) is None:
            continue
        included = strip_pins.included_path(target, _folder(file) / file.name, line.where)
        is_constraint = constraint or line.content.startswith(("-c", "--c"))
        yield from _lines(included, is_constraint, (*chain, real), f"{line.where}: ")


def _parse(line: strip_pins.Line, constraint: bool) -> list[Wanted]:
    with _as_tool_errors():
        text, editable, _ = strip_pins.split_line(line)
        if not text:
            return []
        name = strip_pins.identify(text, editable, line.where)[0]
    with suppress(ValueError):  # Most requirements have no marker.
        if not Marker(text.rpartition(";")[2]).evaluate():
            return []
    hashes = frozenset(digest.lower() for digest in HASH.findall(line.content))
    return [Wanted(name or "", text, line.where, hashes, constraint)]
