"""Where the build context, the locks and the command's own state are."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
INSTALLED = (_PACKAGE / "context").is_dir()
CONTEXT = _PACKAGE / "context" if INSTALLED else _PACKAGE.parents[1]


def state_dir() -> Path:
    """One folder per user, so that every checkout and install shares an engine, a base and a build cache."""
    if chosen := os.environ.get("VLLM_IMAGES_STATE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "vllm-images"


def writable_locks() -> Path:
    """Where `lock` writes: a folder the user named, the checkout, or the state folder of an installed command."""
    if chosen := os.environ.get("VLLM_IMAGES_LOCKS"):
        return Path(chosen).resolve()
    return state_dir() / "locks" if INSTALLED else CONTEXT / "requirements"


def locks_holding(release: str) -> Path | None:
    """The folder that has `release`'s locks. The user's own come before the shipped ones."""
    for root in (writable_locks(), CONTEXT / "requirements"):
        if (root / release / "release.json").is_file():
            return root
    return None


def locked_releases() -> list[str]:
    roots = (writable_locks(), CONTEXT / "requirements")
    return sorted({found.parent.name for root in roots for found in root.glob("*/release.json")})
