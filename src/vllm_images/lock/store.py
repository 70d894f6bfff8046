"""A release's folder of locks: reading the last one, and replacing it whole."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.version import VERSION_PATTERN, Version

from vllm_images import paths, ui
from vllm_tools.plan.pins import read_release
from vllm_tools.spec.devices import VARIANTS
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import read

from . import lockfile
from .model import ALL_GROUPS, Previous, exact_pins


def contents(folder: Path) -> dict[str, bytes]:
    return {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def _staging(target: Path) -> Path:
    return target.with_name(f".{target.name}.staging")


def _settle(target: Path) -> None:
    """Put the old locks back if a write stopped between its two renames, and clear what it left."""
    old = _staging(target) / "old"
    if old.is_dir() and not target.exists():
        old.rename(target)
    shutil.rmtree(_staging(target), ignore_errors=True)


@contextmanager
def exclusive(target: Path) -> Iterator[None]:
    """Keep other `lock` commands out of the folder, so that none loses another's upgrade."""
    target.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(target.parent, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            ui.say(f"Waiting for another `vllm-images lock` that is writing to {target.parent}")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _settle(target)
        yield
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Stored:
    """The locks of one release, as a new lock starts from them."""

    release: str
    pins: Previous
    set_aside: frozenset[str] = frozenset()
    """The packages for which an upgrade has made vLLM's test requirements give way."""
    upgraded: frozenset[str] = frozenset()
    """The packages that `--upgrade-package` has named. Another release does not take them back."""


def stored(folder: Path) -> Stored:
    """Read a release's folder, among the stock locks or in an image file's lock."""
    pins: Previous = {}
    for variant in (variant for variant in VARIANTS if (folder / variant.name).is_dir()):
        wanted = [folder / variant.name / f"{group}.txt" for group in ALL_GROUPS]
        files = {str(file): file.read_bytes() for file in wanted if file.is_file()}
        entries = [entry for name in files for entry in read(files, name)]
        arches = lockfile.arches(files.get(str(wanted[0]), b"")) or variant.arches
        pins |= {(variant.name, arch): exact_pins(entries, arch) for arch in arches}
    record = {}
    with suppress(ToolError):  # A damaged record is written anew.
        record = read_release(folder.parent, folder.name)
    return Stored(folder.name, pins, *(frozenset(record.get(key, ())) for key in ("set_aside", "upgraded")))


def nearest(release: str) -> list[Stored]:
    """The release's own locks and those of the newest release before it, where they exist."""
    known = [each for each in paths.locked_releases() if re.fullmatch(VERSION_PATTERN, each, re.VERBOSE)]
    earlier = sorted((each for each in known if Version(each) < Version(release)), key=Version)
    return [stored(root / each) for each in (release, *earlier[-1:]) if (root := paths.locks_holding(each))]


def write(target: Path, files: Mapping[str, str]) -> bool:
    """Replace `target` with a folder of `files`, never a mix of old and new. False if it already is that."""
    encoded = {name: text.encode() for name, text in files.items()}
    if contents(target) == encoded:
        return False
    new = _staging(target) / "new"
    try:
        for name, data in encoded.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(data)
        if target.exists():
            target.rename(new.with_name("old"))
        new.rename(target)
    finally:
        _settle(target)
    return True
