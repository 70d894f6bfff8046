"""The files in the state folder. Those of one line carry a choice from one build to the next."""

import hashlib
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from vllm_images import paths, ui

_STAMP = "%Y-%m-%dT%H:%M:%SZ"


def key(*parts: object) -> str:
    """A file name that stands for these values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def recall(name: str, pattern: str) -> str | None:
    """The file's line. None if the file is missing, or if it is damaged, which is reported."""
    file = paths.state_dir() / name
    if not file.exists():
        return None
    with suppress(OSError, ValueError):
        if re.fullmatch(pattern, line := file.read_text().strip()):
            return line
    ui.warn(f"{file} is damaged, so its content is ignored. It is safe to delete.")
    return None


def put(file: Path, content: bytes | Path) -> None:
    """Write or copy a file of the state folder in one step, because another run may be reading it."""
    draft = paths.state_dir() / f".draft-{os.getpid()}"
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        if isinstance(content, Path):
            shutil.copy2(content, draft)
        else:
            draft.write_bytes(content)
            draft.chmod(0o644)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def remember(name: str, line: str) -> None:
    put(paths.state_dir() / name, line.encode())


def refresh_stamp(renew: bool, save: bool = True) -> str | None:
    """When Debian's updates were last taken. Without it, a build would fall back to the layers from before them."""
    file = paths.state_dir() / "refreshed"
    if renew:
        stamp = time.strftime(_STAMP, time.gmtime())
    elif (kept := recall(file.name, r"[\dT:Z-]{20}")) or not file.exists():
        return kept
    else:
        stamp = time.strftime(_STAMP, time.gmtime(file.stat().st_mtime))
    if save:
        remember(file.name, stamp)
    return stamp
