"""Reads a release's record, release.json."""

from pathlib import Path
from typing import Any

from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import parse_json, read_bytes, refuse_conflict

LOCK_FORMAT = 1
_KEYS = {
    "sdist": {"filename", "sha256"},
    "triton_cpu": {"version", "url", "sha256", "required"},
    "wheels": set(),
    "left_out": set(),
}


def read_release(locks: Path, release: str) -> dict[str, Any]:
    path = locks / release / "release.json"
    if not path.is_file():
        known = ", ".join(sorted(found.parent.name for found in locks.glob("*/release.json"))) or "none"
        raise ToolError(
            f"vLLM {release} has no lock (locked releases: {known})",
            f"choose one of those, or run: vllm-images lock {release}",
            code="no-lock",
        )
    content = read_bytes(path, "bad-lock")
    refuse_conflict(content.decode(errors="replace"), path, "bad-lock", "run `vllm-images lock` again")
    try:
        data: dict[str, Any] = parse_json(content)
        if data["format"] > LOCK_FORMAT:
            cause = f"the lock of {release} has format {data['format']}, which is too new"
            raise ToolError(cause, "update vllm-images", code="lock-too-new")
        if data["release"] and all(keys <= data[name].keys() for name, keys in _KEYS.items()):
            return data
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ToolError(f"{path} is damaged", f"restore it, or run: vllm-images lock {release}", code="bad-lock")
