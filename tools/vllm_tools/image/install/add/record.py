"""Keeps the image's lock equal to what is installed, and records how that differs from what was built."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.utils import canonicalize_version

from vllm_tools.image.install.guard import Target
from vllm_tools.image.verify.gate.dependencies import unmet
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec import protected
from vllm_tools.spec.changes import ADDED, Change, read_changes, write_changes
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Pin, read_image_lock, read_receipts


def environment(target: Target) -> Environment:
    return Environment([target.site], target.image_json, target.lock)


def record_installed(target: Target, override: bool = False) -> tuple[list[Pin], list[str]]:
    """Accept what pip or uv has done. Gives the new pins, which have no hashes, and the removed names."""
    locked = {pin.name: pin.version for pin in read_image_lock(target.lock)}
    installed = {name: dist.version for name, dist in environment(target).installed.items()}
    pins = [
        Pin(name, version)
        for name, version in sorted(installed.items())
        if canonicalize_version(version) != canonicalize_version(locked.get(name, ""))
    ]
    removed = sorted(locked.keys() - installed.keys())
    if guarded := sorted(filter(target.protection().guards, [*(pin.name for pin in pins), *removed])):
        lines = [
            f"  {name}: the lock has {locked.get(name, 'none')}, and {installed.get(name, 'none')} is installed"
            for name in guarded
        ]
        raise ToolError(
            "\n".join(["protected packages have changed, so nothing was recorded", *lines]),
            "remove the step that changed them; "
            f"or, if the change is meant, set {protected.SWITCH}={','.join(guarded)} for this command",
        )
    write(target, pins, removed, override)
    return pins, removed


def write(target: Target, pins: Sequence[Pin], removed: Collection[str] = (), override: bool = False) -> None:
    """Move each changed package's pin to added.txt. With `override`, accept every unmet requirement."""
    folder, facts = target.lock, target.protection().facts
    folder.mkdir(parents=True, exist_ok=True)
    locked = {pin.name: pin.version for pin in read_image_lock(folder)}
    recorded = read_changes(folder)
    changes = dict(recorded)
    now = {pin.name: pin.version for pin in pins} | dict.fromkeys(removed, "")
    for name, version in now.items():
        built = changes[name].built if name in changes else locked.get(name, "")
        changes[name] = Change(built, version, unprotected=protected.is_protected(name, facts))
    if now:
        _replace_pins(folder, now, pins)
    if override or any(change.overrides for change in changes.values()):
        for name, needs in _unmet(target, changes).items():
            version = locked.get(name, "")
            change = changes.get(name, Change(version, version))
            if override or change.overrides:
                changes[name] = change._replace(overrides=tuple(sorted(needs)))
    added = {pin.name for pin in read_image_lock(folder) if pin.file == ADDED}
    changes = {
        name: change
        for name, change in changes.items()
        if name in added or change.built != change.now or change.overrides
    }
    if changes != recorded:
        write_changes(changes, folder)


def _replace_pins(folder: Path, names: Collection[str], pins: Sequence[Pin]) -> None:
    (folder / ADDED).touch()
    for path in sorted(folder.glob("*.txt")):
        old = read_receipts(path)
        new = [*(pin for pin in old if pin.name not in names), *(pins if path.name == ADDED else [])]
        if new != old:
            path.write_text("".join(f"{pin.line()}\n" for pin in new))


def _unmet(target: Target, changes: Collection[str]) -> dict[str, set[str]]:
    """The unmet requirements on each package, with an empty set for a recorded one that meets them all."""
    needs: dict[str, set[str]] = defaultdict(set, {name: set() for name in changes})
    for each in unmet(environment(target)):
        if not each.on_purpose:
            needs[each.name].add(each.need)
    return needs
