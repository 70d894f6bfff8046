"""The differences between two snapshots."""

from dataclasses import dataclass
from itertools import takewhile

from vllm_images.diff.snapshot import Snapshot


@dataclass(frozen=True)
class Change:
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Difference:
    old: Snapshot
    new: Snapshot
    changes: dict[str, list[Change]]
    shared_layers: int

    @property
    def pull_bytes(self) -> int:
        """Unpacked. A registry sends them compressed."""
        return sum(size for _, size in self.new.layers[self.shared_layers :])

    @property
    def differs(self) -> bool:
        return any(self.changes.values()) or not self.shared_layers == len(self.old.layers) == len(
            self.new.layers
        )


def compare(old: Snapshot, new: Snapshot) -> Difference:
    changes = {}
    for section, before in old.sections.items():
        after = new.sections[section]
        names = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
        changes[section] = [Change(name, before.get(name), after.get(name)) for name in names]
    # A node reuses a layer only on top of the same layers.
    pairs = zip(old.layers, new.layers, strict=False)
    return Difference(old, new, changes, len(list(takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))))
