"""What a release's first lock takes over from the lock of another release."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from packaging.version import Version

from vllm_tools.spec.devices import DEVICES
from vllm_tools.spec.requirements import Entry

from . import upgrade as upgrading
from .model import Pins, public, versions

# These are in the last layer, but each version of them is for one version of CUDA.
_WITH_THE_TOOLKIT = "cuda-(bindings|python|toolkit)"


@dataclass(frozen=True)
class Carried:
    """For one device and architecture."""

    device: str
    pins: Pins
    upgraded: Collection[str]
    runtime: Sequence[Entry]
    """The new release's direct requirements."""

    def layers(self) -> list[dict[str, str]]:
        """The versions in each layer that can outlive the release: all but the last. None can once torch moves."""
        torch = {public(entry.pinned) for entry in self.runtime if entry.name == "torch" and entry.pinned}
        earlier, device = versions(self.pins), DEVICES[self.device]
        if earlier.get("torch") not in torch:
            return []
        *lasting, _ = device.layers
        found = [{n: v for n, v in earlier.items() if device.layer_of(n) == layer} for layer in lasting]
        return [*found, {n: v for n, v in earlier.items() if re.fullmatch(_WITH_THE_TOOLKIT, n)}]

    def preferred(self, of_vllm: Mapping[str, str]) -> dict[str, str]:
        """vLLM's versions come before the earlier ones, except in those layers and where they would undo a fix."""
        earlier = versions(self.pins)
        fixes = {
            name: max(earlier[name], of_vllm.get(name, earlier[name]), key=Version)
            for name in earlier.keys() & self.upgraded
        }
        held = {name: version for layer in self.layers() for name, version in layer.items()}
        return earlier | dict(of_vllm) | fixes | held

    def lowered(
        self, pins: Pins, entries: Sequence[Entry], locks: Sequence[Mapping[str, str]]
    ) -> dict[str, str]:
        """The reason for each of `pins` that is older than it was. `locks` are vLLM's own."""
        reasons = {}
        for name in pins.keys() & self.pins.keys():
            before, after = public(self.pins[name].version), public(pins[name].version)
            if Version(after) >= Version(before):
                continue
            if holders := upgrading.holders(name, before, entries):
                reasons[name] = "; ".join(holders)
            elif any(lock.get(name) == after for lock in locks):
                reasons[name] = "vLLM's own lock has this version"
            else:
                reasons[name] = (
                    f"it is what fits the packages that need it: {', '.join(sorted(pins[name].via))}"
                )
        return reasons
