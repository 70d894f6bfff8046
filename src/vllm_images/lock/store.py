"""A release's folder of locks: reading the last one, and replacing it whole."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_images import paths, ui
from vllm_tools.plan.pins import read_release
from vllm_tools.spec.devices import VARIANTS
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import read

from . import reqfile
from .model import ALL_GROUPS, Pins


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


def previous(release: str) -> dict[tuple[str, str], Pins]:
    """Every pin of each variant and architecture, from the user's locks or else the shipped ones."""
    root = paths.locks_holding(release)
    if root is None:
        return {}
    found: dict[tuple[str, str], Pins] = {}
    for variant in (variant for variant in VARIANTS if (root / release / variant.name).is_dir()):
        wanted = [root / release / variant.name / f"{group}.txt" for group in ALL_GROUPS]
        files = {str(file): file.read_bytes() for file in wanted if file.is_file()}
        entries = [entry for name in files for entry in read(files, name)]
        found |= {(variant.name, arch): reqfile.pins(entries, arch) for arch in variant.arches}
    return found


def set_aside(release: str) -> frozenset[str]:
    """The packages for which an earlier upgrade has made vLLM's test requirements give way."""
    with suppress(ToolError):  # A damaged record is written anew.
        if root := paths.locks_holding(release):
            return frozenset(read_release(root, release).get("set_aside", ()))
    return frozenset()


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
