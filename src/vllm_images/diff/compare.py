"""The differences between two inventories."""

import re
from dataclasses import dataclass
from itertools import takewhile

from vllm_images.diff.sections import sections
from vllm_images.report.inventory import Inventory, Layer
from vllm_tools.spec.changes import FROM_IMAGE_FILE

_ADDITIONS = FROM_IMAGE_FILE.removesuffix(".txt")
# How our Dockerfiles make a layer of Python packages, and the name of that step's lock in the image.
_STEPS = {
    r"/step/install ([\w-]+)": r"\1",
    r"/step/add\b": _ADDITIONS,
    r"^COPY /out/(binaries|python)/ ": "vllm",
}


@dataclass(frozen=True)
class Change:
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Difference:
    old: Inventory
    new: Inventory
    changes: dict[str, list[Change]]
    shared_layers: int

    @property
    def pulled(self) -> list[Layer]:
        return self.new.stack[self.shared_layers :]

    @property
    def pull_bytes(self) -> int:
        """Unpacked. A registry sends them compressed."""
        return sum(layer.size for layer in self.pulled)

    @property
    def differs(self) -> bool:
        return any(self.changes.values()) or bool(self.pulled) or len(self.old.stack) > self.shared_layers

    @property
    def gaps(self) -> list[str]:
        return list(dict.fromkeys(self.old.gaps + self.new.gaps))

    def causes(self, layer: Layer) -> list[str] | None:
        """The packages that changed in a layer of the new image, came into it or left it. None if that is not known."""
        debian = self.changes["debian"]
        if "/step/install debian" in layer.command:
            return [change.name for change in debian] or None
        if "/step/apt.sh install" in layer.command:
            return [change.name for change in debian if change.old and change.new] or None
        for pattern, name in _STEPS.items():
            if self.old.locks and (step := re.search(pattern, layer.command)):
                return self._changed_in(step.expand(name))
        return None

    def _changed_in(self, lock: str) -> list[str]:
        before, after = (side.locks.get(lock, {}) for side in (self.old, self.new))
        changed = {package for package, _ in before.items() ^ after.items()}
        if lock != _ADDITIONS:  # An override leaves the lock of the layer that it covers, but not that layer.
            changed -= {
                package for side in (self.old, self.new) for package in side.locks.get(_ADDITIONS, {})
            }
        return sorted(changed)


def compare(old: Inventory, new: Inventory) -> Difference:
    changes, now = {}, sections(new)
    for section, before in sections(old).items():
        after = now[section]
        names = sorted({name for name, _ in before.items() ^ after.items()})
        changes[section] = [Change(name, before.get(name), after.get(name)) for name in names]
    # A node reuses a layer only on top of the same layers.
    same = (one.digest == other.digest for one, other in zip(old.stack, new.stack, strict=False))
    return Difference(old, new, changes, len(list(takewhile(bool, same))))
