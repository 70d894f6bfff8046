"""An image file's `base`, and the digest that its lock fixes."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress

from vllm_images import base, ui
from vllm_images.credentials import redact
from vllm_images.engine import connect
from vllm_images.image_file.model import ImageFile
from vllm_tools.plan.additions import read_text
from vllm_tools.spec.errors import ToolError

FOLDER = "base"
# One line, NAME@DIGEST, so that two branches which move it conflict.
LOCK = f"{FOLDER}/image.txt"


def _named(file: ImageFile) -> str:
    name: str = file.keys.get("base", "").strip()
    if name and not base.REFERENCE.fullmatch(name):
        raise file.fault(
            f"`base` is {name[:200]!r}, which is not the name of an image",
            'Write it as NAME:TAG or NAME@sha256:DIGEST, such as "debian:trixie-slim".',
        )
    if name.startswith(f"{base.REPOSITORY}:"):
        raise file.fault(
            f"`base` is {name}, which the command made on one machine, and no registry has",
            "Remove `base`; or push that image to your registry, and name it there.",
        )
    return name


def pinned(file: ImageFile) -> str | None:
    """NAME@DIGEST. It is empty without the key, and None if the lock has no digest for that name."""
    name = _named(file)
    if not name or "@" in name:
        return name
    locked = read_text(file.lock / LOCK).strip() if (file.lock / LOCK).is_file() else ""
    return locked if re.fullmatch(rf"{re.escape(name)}@{base.DIGEST}", locked) else None


def for_build(file: ImageFile) -> str:
    """BASE_IMAGE may name a mirror of the locked base, and no other base."""
    locked, given = pinned(file) or "", os.environ.get("BASE_IMAGE", "")
    if locked and given and not given.endswith(digest := locked[locked.index("@") :]):
        raise ToolError(
            f"{file.path} has its base locked to {locked}, and BASE_IMAGE would replace it.",
            f"Unset BASE_IMAGE. For a mirror of that base, set it to MIRROR/NAME{digest}.",
            code="conflicting-options",
        )
    return "" if given else locked


def _ask_registry(name: str) -> str:
    """Docker's client has the user's logins. The digest is the index's, so it holds for every platform."""
    command = ("buildx", "imagetools", "inspect", "--format={{json .Manifest}}", "--", name)
    engine = connect()
    with ui.step(f"Locking {name}"):
        done = engine.run(*command, check=False, timeout=300)
    with suppress(ValueError, LookupError):
        return f"{name}@{json.loads(done.stdout)['digest']}"
    raise ToolError(
        f"The registry gave no digest for {name}: {redact(done.stderr.strip().removeprefix('ERROR: '))}",
        "Check `base`, and run `docker login` for its registry. "
        "With no registry in reach, write it as NAME@sha256:DIGEST, or remove it.",
        code="base-unavailable",
    )


def lock_texts(file: ImageFile, upgrade: bool, tell: Callable[[str], None]) -> dict[str, str]:
    """The digest stays, and no registry is asked, until the file names another base or the user upgrades."""
    name, earlier = _named(file), pinned(file)
    if not name or "@" in name:
        return {}
    locked = earlier if earlier and not upgrade else _ask_registry(name)
    if locked != earlier:
        tell(f"{name}: {earlier[-64:-52] if earlier else 'none'} -> {locked[-64:-52]}")
    return {LOCK: f"{locked}\n"}
