"""Folders in the state folder that stand in for the user's as build contexts.

They are kept, so that a printed command works.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from vllm_images import paths, state
from vllm_images.image_file.files import context, say_left_out
from vllm_tools.common.wheel import tree
from vllm_tools.common.wheel.checkout import CHOSEN, Checkout
from vllm_tools.spec.files import read_bytes
from vllm_tools.spec.requirements import Pin

# vLLM tracks files in these folders that its own rules ignore.
_PARTLY_IGNORED = ("benchmarks", "csrc", "tests", "vllm")


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _copy_of(folder: Path, kind: str, members: Mapping[str, Path | bytes]) -> Path:
    """The same folder in each build, so that only changed files are copied, and sent to the engine."""
    copy = paths.state_dir() / kind / hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    for path in sorted(copy.rglob("*"), reverse=True):
        if path.is_dir():
            if not any(path.iterdir()):
                path.rmdir()
        elif path.relative_to(copy).as_posix() not in members:
            path.unlink()
    for name, member in members.items():
        if isinstance(member, bytes) or not (copy / name).exists() or _stamp(copy / name) != _stamp(member):
            state.put(copy / name, member)
    return copy


def patches(files: list[Path]) -> Path:
    """A context is a folder, and its patches apply in order of name."""
    return context(
        {f"{n:03}-{path.name}": read_bytes(path, "bad-option", 2**27) for n, path in enumerate(files, 1)}
    )


def wheelhouse(folder: Path, wheels: Mapping[str, Pin]) -> Path:
    """A context holds a link, and not its target. So a folder with links is replaced by one with the wheels."""
    files = [Path(pin.url) for pin in wheels.values()]
    if not any(file.is_symlink() for file in files):
        return folder
    return _copy_of(folder, "wheelhouses", {file.name: file for file in files})


def source(folder: Path) -> Path:
    """Only what belongs to the source. Without git's index, the build decides: it knows the release's files."""
    checkout = Checkout(folder)
    indexed = PurePosixPath("vllm/__init__.py") in checkout.tracked
    members: dict[str, Path | bytes] = {CHOSEN: b""} if indexed else {}
    left_out = []
    for name in tree.files_under(folder):
        undecided = not indexed and name.partition("/")[0] in _PARTLY_IGNORED
        if checkout.is_private(name) if undecided else checkout.leaves_out(name):
            left_out.append(name)
        else:
            members[name] = folder / name
    say_left_out(folder, left_out)
    return _copy_of(folder, "checkouts", members)
