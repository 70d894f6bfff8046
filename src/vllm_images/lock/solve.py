"""One resolution for each device and architecture, split into the files of each row."""

from dataclasses import dataclass, replace

from vllm_images import ui
from vllm_images.network import Network

from . import inputs
from .model import ARCHES, GROUPS, ROWS, TORCH_FAMILY, Pins, Row, versions
from .resolver import Resolver, exact
from .tree import Tree

# Keyed by row name and architecture.
Previous = dict[tuple[str, str], Pins]
Solution = dict[tuple[str, str], dict[str, Pins]]


@dataclass(frozen=True)
class Solver:
    network: Network
    tree: Tree
    left_out: list[inputs.LeftOut]
    cpu_torch: Pins
    previous: Previous
    upgrades: dict[str, str]

    def solve(self) -> Solution:
        solution: Solution = {}
        # Each resolution prefers what the ones before it chose, so that images share layers.
        chosen: dict[str, str] = {}
        for device in ("cuda", "cpu"):
            for arch in ARCHES:
                rows = [row for row in ROWS if row.device == device and arch in row.arches]
                with ui.step(f"Resolving {device} for {arch}"):
                    groups = inputs.requirements(self.tree, device, arch)
                    joint = self._joint(Resolver(self.network, arch), device, rows, groups, chosen)
                    resolver = Resolver(self.network, arch, cache_first=True)
                    hashes = resolver.hashes(versions(joint))
                    joint = {name: replace(pin, hashes=hashes[name]) for name, pin in joint.items()}
                    for row in rows:
                        solution[row.name, arch] = self._split(resolver, row, groups, joint)
                chosen |= versions(joint)
        return solution

    def _excluded(self, device: str, arch: str, groups: list[str]) -> list[str]:
        rules = [rule for rule in self.left_out if rule.applies_to(device, arch)]
        return [rule.name for rule in rules if not set(rule.kept_in).intersection(groups)]

    def _joint(
        self,
        resolver: Resolver,
        device: str,
        rows: list[Row],
        groups: dict[str, list[str]],
        chosen: dict[str, str],
    ) -> Pins:
        preferences = versions(self.tree.tested_pins(device))
        preferences = {name: version for name, version in preferences.items() if name not in self.upgrades}
        preferences |= chosen
        for row in rows:
            earlier = versions(self.previous.get((row.name, resolver.arch), {}))
            preferences |= {name: version for name, version in earlier.items() if name not in self.upgrades}
        constraints = [name + specifier for name, specifier in self.upgrades.items()]
        if device == "cpu":
            constraints += exact(versions(self.cpu_torch))
        excluded = self._excluded(device, resolver.arch, list(groups))
        return resolver.resolve(groups, constraints=constraints, preferences=preferences, excluded=excluded)

    def _split(
        self, resolver: Resolver, row: Row, groups: dict[str, list[str]], joint: Pins
    ) -> dict[str, Pins]:
        """uv works out what each file needs under the joint pins, since extras make that more than a graph walk."""
        available = joint | self.cpu_torch if row.cpu_torch else joint
        files: dict[str, Pins] = {}
        for group, bases in GROUPS.items():
            needed = resolver.resolve(
                {name: groups[name] for name in (*bases, group)},
                constraints=exact(versions(joint)),
                excluded=self._excluded(row.device, resolver.arch, [*bases, group]),
                cut=_gpu_dependencies(joint) if row.cpu_torch else {},
            )
            files[group] = {
                name: replace(available[name], via=pin.via)
                for name, pin in needed.items()
                if not any(name in files[base] for base in bases)
            }
        return files


def _gpu_dependencies(joint: Pins) -> dict[str, list[str]]:
    """What PyPI's torch family needs and the +cpu builds do not."""
    gpu = [name for name in joint if name == "triton" or name.startswith(("cuda-", "nvidia-"))]
    return dict.fromkeys(TORCH_FAMILY, gpu)
