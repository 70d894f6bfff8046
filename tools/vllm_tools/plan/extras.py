"""Checks the chosen extras against the device and against what its lock holds."""

from collections.abc import Collection
from pathlib import Path

from vllm_tools.spec.devices import one_of
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import EXTRAS, declared, with_included


def checked_extras(names: Collection[str], device: str, folder: Path) -> list[str]:
    """`names` and the extras that they include. `folder` is the variant's lock."""
    locked = {path.stem.removeprefix("extra-") for path in folder.glob("extra-*.txt")}
    offered = sorted(locked | {name for name, extra in EXTRAS.items() if device in extra.devices})
    for name in names:
        if device not in (devices := declared(name).devices):
            raise ToolError(
                f"the extra {name} exists only for {' and '.join(devices)}, and this build is for {device}",
                f"build for {devices[0]}, or choose from: {', '.join(offered)}",
                code="bad-option",
            )
        one_of("extra", name, offered)
    chosen = with_included(names)
    if missing := [name for name in chosen if declared(name).locked and name not in locked]:
        release = folder.parent.name
        raise ToolError(
            f"the lock of vLLM {release} for {folder.name} lacks the extra {', '.join(missing)}",
            f"run `vllm-images lock {release} --device {device}`, which adds it or says why it cannot",
            code="no-lock",
        )
    return chosen
