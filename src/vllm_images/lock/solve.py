"""One resolution for each device and architecture, split into the files of each row."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from vllm_images import ui
from vllm_images.errors import UserError
from vllm_images.network import Network

from . import inputs
from .model import ARCHES, GROUPS, ROWS, TORCH_FAMILY, Pins, Row, public, versions
from .resolver import Resolver, exact
from .tree import Tree

# Keyed by row name and architecture.
Previous = dict[tuple[str, str], Pins]
Solution = dict[tuple[str, str], dict[str, Pins]]
Groups = dict[str, list[str]]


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
        # Each resolution prefers what was chosen for x86_64 before it, so that images share layers.
        chosen: dict[str, str] = {}
        for device in dict.fromkeys(row.device for row in ROWS):
            for arch in ARCHES:
                with ui.step(f"Resolving {device} for {arch}"):
                    groups = inputs.requirements(self.tree, device, arch)
                    joint = self._joint(device, arch, groups, chosen)
                    for row in _rows(device, arch):
                        solution[row.name, arch] = self._split(row, arch, groups, joint)
                if arch == ARCHES[0]:
                    chosen |= versions(joint)
        return solution

    def _excluded(self, device: str, arch: str, groups: list[str]) -> list[str]:
        rules = [rule for rule in self.left_out if rule.applies_to(device, arch)]
        return [rule.name for rule in rules if not set(rule.kept_in).intersection(groups)]

    def _kept(self, row: Row, arch: str) -> Pins:
        return {
            n: pin for n, pin in self.previous.get((row.name, arch), {}).items() if n not in self.upgrades
        }

    def _joint(self, device: str, arch: str, groups: Groups, chosen: dict[str, str]) -> Pins:
        """Every file's requirements at once. Earlier pins, ours and then vLLM's, are only preferences."""
        kept = {name: v for row in _rows(device, arch) for name, v in versions(self._kept(row, arch)).items()}
        tested = {n: v for n, v in versions(self.tree.tested_pins(device)).items() if n not in self.upgrades}
        hints = tested | chosen
        constraints = [name + specifier for name, specifier in self.upgrades.items()]
        if device == "cpu":
            constraints += exact(versions(self.cpu_torch))
        while True:
            joint = Resolver(self.network, arch).resolve(
                groups,
                constraints=constraints,
                preferences=hints | kept,
                excluded=self._excluded(device, arch, list(groups)),
            )
            joint = Resolver(self.network, arch, cache_first=True).hashed(joint)
            # vLLM tests on another Python, so a version of its choice may have no wheel for ours.
            unfit = {n for n, pin in joint.items() if pin.sdist_only and n in hints and n not in kept}
            if not unfit:
                return joint
            hints = {name: version for name, version in hints.items() if name not in unfit}

    def _split(self, row: Row, arch: str, groups: Groups, joint: Pins) -> dict[str, Pins]:
        """uv finds what each file needs under the joint pins: extras make that more than a graph walk."""
        available = _with_earlier_hashes(
            joint | self.cpu_torch if row.cpu_torch else joint, self._kept(row, arch)
        )

        def with_bases(group: str) -> Pins:
            names = [*GROUPS[group], group]
            return Resolver(self.network, arch, cache_first=True).resolve(
                {name: groups[name] for name in names},
                constraints=exact(versions(joint)),
                excluded=self._excluded(row.device, arch, names),
                cut=_gpu_dependencies(joint) if row.cpu_torch else {},
            )

        with ThreadPoolExecutor() as pool:
            needed = dict(zip(GROUPS, pool.map(with_bases, GROUPS), strict=True))
        return {
            group: {
                name: replace(available[name], via=pin.via)
                for name, pin in needed[group].items()
                if not any(name in needed[base] for base in bases)
            }
            for group, bases in GROUPS.items()
        }


def _rows(device: str, arch: str) -> list[Row]:
    return [row for row in ROWS if row.device == device and arch in row.arches]


def _with_earlier_hashes(pins: Pins, kept: Pins) -> Pins:
    """A pin that stays keeps its hashes: a file that appears on the index later is not trusted unasked."""
    same = {n: old for n, old in kept.items() if n in pins and pins[n].version == old.version and old.hashes}
    for name, old in same.items():
        if set(old.hashes).isdisjoint(pins[name].hashes):
            raise UserError(
                f"No file now offered for {name} {old.version} has a hash that the lock holds.",
                f"If you trust the new files, add --upgrade-package {name}=={public(old.version)}.",
            )
    return pins | {name: replace(pins[name], hashes=old.hashes) for name, old in same.items()}


def _gpu_dependencies(joint: Pins) -> dict[str, list[str]]:
    """What PyPI's torch family needs and the +cpu builds do not."""
    gpu = [name for name in joint if name == "triton" or name.startswith(("cuda-", "nvidia-"))]
    return dict.fromkeys(TORCH_FAMILY, gpu)
