"""What an image file adds to a variant's lock: additions.txt, build/NAME.txt and vllm-image.json."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_tools.changes import FROM_IMAGE_FILE
from vllm_tools.errors import ToolError
from vllm_tools.spec.requirements import Pin, read_lock

RECORD = "vllm-image.json"
FORMAT = 1
LOCK_AGAIN = "run `vllm-images lock` beside the image file, and commit the result"


@dataclass(frozen=True)
class Local:
    """A package that the image file names by path or URL."""

    source: str
    file: str
    """Its name in the `packages` folder of the `additions` context."""
    version: str = ""
    """Empty for a folder or an sdist."""
    sha256: str = ""
    """Empty for a folder, whose code may change without a new lock."""
    replaces: bool = False
    """It stands for vLLM or a locked package, and so goes through the wheelhouse."""


@dataclass(frozen=True)
class Additions:
    pins: dict[str, Pin] = field(default_factory=dict)
    local: dict[str, Local] = field(default_factory=dict)
    build_tools: dict[str, list[Pin]] = field(default_factory=dict)
    """For each package that has no wheel."""
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each package, its `version` and the `ranges` that it does not meet."""

    @property
    def versions(self) -> dict[str, str]:
        """Empty where only the build will know."""
        local = {name: each.version for name, each in self.local.items() if not each.replaces}
        return {name: pin.version for name, pin in self.pins.items()} | local


def read_record(folder: Path) -> dict[str, Any] | None:
    """None in a lock that no image file made."""
    path = folder / RECORD
    if not path.exists():
        return None
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            cause = f"{path} has format {record['format']}, which is too new"
            raise ToolError(cause, "update vllm-images", code="lock-too-new")
        if all(isinstance(record[key], dict) for key in ("inputs", "local", "overrides")):
            return record | {"local": {name: Local(**each) for name, each in record["local"].items()}}
    except (ValueError, LookupError, TypeError):
        pass
    raise ToolError(f"{path} is damaged", f"restore it; or delete it, and {LOCK_AGAIN}", code="bad-lock")


def read_additions(folder: Path, arch: str) -> Additions:
    if not (record := read_record(folder)):
        return Additions()
    if (locked := record["inputs"].get("arch")) != arch:
        raise ToolError(
            f"the image file is locked for {locked}, and this build is for {arch}",
            f"set `platform` in the image file, and {LOCK_AGAIN}",
            code="stale-lock",
        )
    tools = {path.stem: list(read_lock(path, arch).values()) for path in sorted(folder.glob("build/*.txt"))}
    return Additions(read_lock(folder / FROM_IMAGE_FILE, arch), record["local"], tools, record["overrides"])
