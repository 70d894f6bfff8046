"""What the user asks for. uv reads the files itself, and this reads what uv's dry run leaves out."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

import strip_pins
from vllm_tools.image.install import pylock
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import MAX_BYTES, refuse_conflict
from vllm_tools.spec.requirements import MAX_LINES, too_much
from vllm_tools.spec.secrets import hide


class Wanted(NamedTuple):
    """One requirement whose marker holds on this machine."""

    name: str  # Empty where only a build would tell.
    text: str  # Without its options.
    hashes: frozenset[str] = frozenset()
    constraint: bool = False

    @property
    def specifier(self) -> SpecifierSet:
        """A wheel stands for the version in its file name."""
        with suppress(ValueError):
            filename = strip_pins.filename_in(strip_pins.location_of(self.text))
            return SpecifierSet(f"=={parse_wheel_filename(filename)[1]}")
        with suppress(ValueError):
            return Requirement(self.text).specifier
        return SpecifierSet()

    @property
    def is_located(self) -> bool:
        """Whether it is a path or a URL."""
        head = self.text.partition(";")[0].strip()
        return "/" in head or bool(strip_pins.ARCHIVE.search(head))


def parse_argument(text: str) -> list[Wanted]:
    """Empty for what is no requirement: uv then says what is wrong with it."""
    with suppress(strip_pins.Refusal):
        if _applies(text):
            return [Wanted(strip_pins.identify(text.strip(), False, "")[0] or "", text)]
    return []


def read(file: Path, constraint: bool = False) -> list[Wanted]:
    """The entries of a requirements file and of the files that it includes."""
    with _as_tool_errors():
        sources = strip_pins.read_all(file).values()
    if sum(len(source.entries) for source in sources) > MAX_LINES:
        raise too_much(file)
    wanted = []
    for source in sources:
        for entry in source.entries:
            if _applies(text := entry.requirement):
                written = re.sub(r"\s#.*|\\\r?\n", " ", source.text[entry.start : entry.end]).lower()
                hashes = frozenset(re.findall(r"--hash[=\s]+(\w+:\w+)", written))
                wanted.append(Wanted(entry.name or "", text, hashes, constraint or entry.constraint))
    return wanted


def _applies(text: str) -> bool:
    with suppress(ValueError, RecursionError):  # Most requirements have no marker.
        return Marker(text.rpartition(";")[2]).evaluate()
    return True


def spool(files: Collection[Path]) -> None:
    """Put a copy in the place of each pipe, such as stdin, because uv reads the files several times."""
    for file in files:
        numbered = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(file))
        if numbered or file == strip_pins.STDIN:
            number = int(numbered[1]) if numbered else 0
            with (
                suppress(OSError),  # uv reports a file that cannot be read.
                open(number, "rb", closefd=False) as pipe,
                open(os.memfd_create("requirements"), "wb") as copy,
            ):
                copy.write(pipe.read(strip_pins.MAX_BYTES + 1))  # The reader refuses that much.
                os.dup2(copy.fileno(), number)


def read_pylock(file: Path) -> list[pylock.Locked] | None:
    """None for a file of another kind."""
    with _as_tool_errors():
        text = strip_pins.read_source(file, "").text
    if len(text) > MAX_BYTES:
        raise too_much(file)
    refuse_conflict(text, file, "bad-requirements")
    folder = Path.cwd() if file == strip_pins.STDIN else file.parent
    return pylock.read(text, file, folder) if strip_pins.PYLOCK.search(text) else None


@contextmanager
def _as_tool_errors() -> Iterator[None]:
    try:
        yield
    except strip_pins.Refusal as refusal:
        cause, _, fix = str(refusal).partition("\nFix: ")
        raise ToolError(hide(cause), fix) from None
