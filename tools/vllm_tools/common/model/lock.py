"""A Hub model's commit, and the hash of each file that is taken from it."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from vllm_tools.common.model.wanted import Wanted
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import parse_json, read_bytes

NAME = "vllm-image-model.json"
FORMAT = 1


def inputs(model: str, want: Wanted) -> dict[str, Any]:
    """What a lock depends on. `model` is NAME[@REVISION], as the user wrote it."""
    return {"model": model, "load_format": want.load_format, "include": list(want.include)}


@dataclass(frozen=True)
class ModelLock:
    name: str
    commit: str
    files: dict[str, str]
    """The SHA-256 of each, by its path in the repository."""
    inputs: dict[str, Any]

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"


def read_lock(folder: Path) -> ModelLock | None:
    if not (path := folder / NAME).exists():
        return None
    try:
        fields = parse_json(read_bytes(path, "bad-lock"))
        if (version := fields.pop("format")) > FORMAT:
            raise ToolError(
                f"{path} has format {version}, which is too new", "update vllm-images", code="lock-too-new"
            )
        lock = ModelLock(**fields)
        inside = not any(
            name.startswith("/") or ".." in PurePosixPath(name).parts for name in dict(lock.files)
        )
        hashed = all(re.fullmatch(r"[0-9a-f]{64}", digest) for digest in lock.files.values())
        if lock.files and inside and hashed and re.fullmatch(r"[0-9a-f]{40}", lock.commit):
            return lock
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ToolError(
        f"{path} is damaged", "restore it; or delete it, and run `vllm-images lock`", code="bad-lock"
    )
