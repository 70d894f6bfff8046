"""Versions and hashes of the +cpu torch family, taken from vLLM's CPU test lock: PyPI has no such wheels."""

from dataclasses import replace

from vllm_tools.spec.devices import TORCH_FAMILY
from vllm_tools.spec.errors import ToolError

from .index import Index
from .model import Pins
from .tree import Tree

_LATER_RELEASES_TRIED = 3


def cpu_torch(tree: Tree, release: str, index: Index, previous: Pins) -> Pins:
    """Hashes that the tree lacks come from our earlier lock, or a later release with the same version."""
    family = tree.cpu_torch()
    if absent := [name for name in TORCH_FAMILY if name not in family]:
        raise ToolError(
            f"vLLM's requirements/test/cpu.txt pins no +cpu build of {', '.join(absent)}.",
            "Lock a release that does (0.33.0 or later), or add those pins with their hashes.",
            code="no-cpu-torch",
        )
    releases = index.releases()
    later = releases[releases.index(release) + 1 :][:_LATER_RELEASES_TRIED]
    donor = previous
    while True:
        for name, pin in family.items():
            if not pin.hashes and name in donor and donor[name].version == pin.version:
                family[name] = replace(pin, hashes=donor[name].hashes)
        unhashed = [f"{name}=={pin.version}" for name, pin in family.items() if not pin.hashes]
        if not unhashed:
            return family
        if not later:
            raise ToolError(
                f"Neither this vLLM nor the releases just after it give hashes for {', '.join(unhashed)}.",
                "Add them to requirements/test/cpu.txt in a checkout, and lock that with --source.",
                code="no-cpu-torch",
            )
        donor = index.tree(later.pop(0)).cpu_torch()
