"""One resolution for each device and architecture, split into the files of each variant."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

from vllm_images import ui
from vllm_images.network import Network
from vllm_tools.spec.devices import TORCH_FAMILY, VARIANTS, Variant
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import ARCHES

from . import give_way, inputs, libraries
from . import upgrade as upgrading
from .carry import Carried
from .give_way import Groups
from .model import GROUPS, Pins, Previous, Solution, public, versions
from .resolver import NoSolution, Resolver, exact
from .tree import Tree

Cut = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Solver:
    network: Network
    tree: Tree
    left_out: list[inputs.LeftOut]
    cpu_torch: Pins
    previous: Previous
    upgrades: dict[str, str]
    variants: Sequence[Variant] = VARIANTS
    upgrade_all: bool = False
    set_aside_before: frozenset[str] = frozenset()
    inherited: Previous = field(default_factory=dict)
    """The pins of another release, for the variants that have no `previous` ones."""
    upgraded_before: frozenset[str] = frozenset()
    set_aside: set[str] = field(default_factory=set)
    """Filled by `solve`: the packages whose locked version is outside what vLLM's tests ask for."""
    raised: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    """Filled by `solve`: for each device and architecture, the least versions that replace torch's pins."""

    def solve(self) -> Solution:
        """A device that has never been locked, and cannot be, is skipped while another one can."""
        solution: Solution = {}
        failures = {}
        # Each resolution prefers what was chosen for x86_64 before it, so that images share layers.
        chosen: dict[str, str] = {}
        for device in dict.fromkeys(variant.device for variant in self.variants):
            try:
                solution |= self._device(device, chosen)
            except NoSolution as error:
                if self.upgrades or any(self._earlier(device, arch) for arch in ARCHES):
                    raise
                failures[device] = error
        for device, failure in failures.items():
            if not solution:
                raise failure
            ui.warn(f"{device} is not locked. {failure.cause}")
        return solution

    def _device(self, device: str, chosen: dict[str, str]) -> Solution:
        solution: Solution = {}
        for arch in (arch for arch in ARCHES if self._variants(device, arch)):
            with ui.step(f"Resolving {device} for {arch}"):
                self.raised[device, arch] = self._raised(device, arch)
                groups, cut, joint = self._relaxed_joint(device, arch, self.of_vllm(device) | chosen)
                for variant in self._variants(device, arch):
                    solution[variant.name, arch] = self._split(variant, arch, groups, joint, cut)
            if arch == ARCHES[0]:
                chosen |= versions(joint)
        return solution

    def of_vllm(self, tested: str) -> dict[str, str]:
        """The versions in vLLM's release lock, or else in that test lock."""
        pins = {} if self.upgrade_all else self.tree.tested_pins(tested) | self.tree.released_pins()
        return {name: version for name, version in versions(pins).items() if name not in self.upgrades}

    def carried(self, device: str, arch: str) -> Carried:
        found = (self.inherited.get((variant.name, arch), {}) for variant in self._variants(device, arch))
        pins = {name: pin for each in found for name, pin in each.items() if name not in self.upgrades}
        return Carried(device, pins, self.upgraded_before, inputs.vllm_entries(self.tree, device, "runtime"))

    def lowered(self, solution: Solution) -> dict[tuple[str, str], dict[str, str]]:
        """Why each pin is older than the inherited one."""
        reasons = {}
        for variant, arch in ((each, arch) for each in self.variants for arch in each.arches):
            groups = solution.get((variant.name, arch), {}).values()
            direct = inputs.entries(self.tree, variant.device, arch).values()
            reasons[variant.name, arch] = self.carried(variant.device, arch).lowered(
                {name: pin for pins in groups for name, pin in pins.items()},
                [entry for entries in direct for entry in entries],
                [self.of_vllm(prefix + variant.device) for prefix in ("", "kv_connectors_")],
            )
        return reasons

    def _raised(self, device: str, arch: str) -> dict[str, str]:
        if device != "cuda":
            return {}
        runtime = inputs.entries(self.tree, device, arch)["runtime"]
        torch = [inputs.from_pypi(entry) for entry in runtime if entry.name == "torch"]
        return libraries.raised(self.tree, Resolver(self.network, arch).resolve({"runtime": torch}))

    def _variants(self, device: str, arch: str) -> list[Variant]:
        return [variant for variant in self.variants if variant.device == device and arch in variant.arches]

    def excluded(self, device: str, arch: str, groups: list[str]) -> list[str]:
        rules = [rule for rule in self.left_out if rule.applies_to(device, arch)]
        return [rule.name for rule in rules if not set(rule.kept_in).intersection(groups)]

    def kept(self, variant: Variant, arch: str) -> Pins:
        return {
            n: pin for n, pin in self.previous.get((variant.name, arch), {}).items() if n not in self.upgrades
        }

    def trusted(self, variant: Variant, arch: str) -> Pins:
        """The pins whose hashes stay for as long as their versions do."""
        inherited = self.inherited.get((variant.name, arch), {})
        return {n: pin for n, pin in inherited.items() if n not in self.upgrades} | self.kept(variant, arch)

    def _earlier(self, device: str, arch: str) -> dict[str, str]:
        variants = (self.previous.get((variant.name, arch), {}) for variant in self._variants(device, arch))
        return {name: version for pins in variants for name, version in versions(pins).items()}

    def _relaxed_joint(self, device: str, arch: str, hints: dict[str, str]) -> tuple[Groups, Cut, Pins]:
        """What ships is decided first wherever an upgrade is concerned, and the tests then make do with it."""
        direct = inputs.entries(self.tree, device, arch)
        direct["runtime"] += libraries.entries(self.raised[device, arch])
        groups = {group: list(map(inputs.from_pypi, found)) for group, found in direct.items()}
        free = {*self.upgrades, *self.set_aside_before}
        if not free and not self.upgrade_all:
            return groups, {}, self._joint(device, arch, groups, hints)
        earlier, for_shipping = self._earlier(device, arch), give_way.shipped_groups(groups)
        entries = [e for group in for_shipping for e in direct[group]]
        resolver = Resolver(self.network, arch)
        try:
            shipped = versions(self._shipped(device, arch, for_shipping, hints))
        except NoSolution:
            upgrading.explain_conflict(self.upgrades, entries, resolver)
            raise
        firm = {
            name: version
            for name, version in shipped.items()
            if name in free or self.upgrade_all or version != earlier.get(name, version)
        }
        loose = give_way.loosened(groups, give_way.unmet(groups, firm) | (free - shipped.keys()))
        # Without these floors, uv would go back to a test package so old that it has no opinion.
        for_tests = earlier.keys() - shipped.keys() - free
        floors = [f"{name}>={earlier[name]}" for name in for_tests]
        cut: Cut = {}
        try:
            joint = self._joint(device, arch, loose, hints, [*exact(firm), *floors])
        except NoSolution:
            named = {entry.name for entry in direct["test"]}
            cut = dict.fromkeys(sorted((for_tests | named) - shipped.keys()), sorted(firm))
            joint = self._joint(device, arch, loose, hints, exact(firm), cut)
            self.set_aside.update(name for name in firm if name in free or firm[name] != earlier.get(name))
        self.set_aside.update(give_way.unmet(groups, versions(joint)))
        for name in sorted(joint.keys() & self.upgrades.keys()) if arch == ARCHES[0] else ():
            if not self.upgrades[name]:
                upgrading.check_moved(
                    name,
                    earlier.get(name),
                    joint[name].version,
                    entries,
                    resolver,
                    lambda more: self._joint(device, arch, loose, hints, [more], cut),
                )
        return loose, cut, joint

    def _shipped(self, device: str, arch: str, groups: Groups, hints: dict[str, str]) -> Pins:
        if floors := upgrading.floors(self.upgrades, self.upgrade_all, self._earlier(device, arch)):
            with suppress(NoSolution):  # The requirements themselves have changed.
                return self._joint(device, arch, groups, hints, floors)
        return self._joint(device, arch, groups, hints)

    def _joint(
        self,
        device: str,
        arch: str,
        groups: Groups,
        hints: dict[str, str],
        more: Sequence[str] = (),
        cut: Mapping[str, Sequence[str]] = {},
    ) -> Pins:
        """The requirements of `groups` at once. Earlier pins, ours and then vLLM's, are only preferences."""
        earlier = {} if self.upgrade_all else self._earlier(device, arch)
        kept = {name: version for name, version in earlier.items() if name not in self.upgrades}
        raised, carried = self.raised[device, arch], self.carried(device, arch)
        kept |= libraries.preferred(
            raised, versions(carried.pins) | self._earlier(device, arch), self.upgrades
        )
        constraints = [*more, *(name + specifier for name, specifier in self.upgrades.items())]
        if device == "cpu":
            constraints += exact(versions(self.cpu_torch))

        def resolve(held: Mapping[str, str]) -> Pins:
            return Resolver(self.network, arch).resolve(
                groups,
                constraints=[*constraints, *exact(held)],
                preferences=carried.preferred(hints) | kept,
                excluded=self.excluded(device, arch, list(groups)),
                cut={**cut, **libraries.cut(raised)},
            )

        while True:
            joint = _keeping(carried.layers(), resolve)
            joint = Resolver(self.network, arch, cache_first=True).hashed(joint)
            # vLLM tests on another Python, so a version of its choice may have no wheel for ours.
            unfit = {n for n, pin in joint.items() if pin.sdist_only and n in hints and n not in kept}
            if not unfit:
                return joint
            hints = {name: version for name, version in hints.items() if name not in unfit}

    def _split(self, variant: Variant, arch: str, groups: Groups, joint: Pins, cut: Cut) -> dict[str, Pins]:
        """uv finds what each file needs under the joint pins: extras make that more than a graph walk."""
        available = with_earlier_hashes(
            joint | self.cpu_torch if variant.cpu_torch else joint, self.trusted(variant, arch)
        )

        cut = {**cut, **libraries.cut(self.raised[variant.device, arch])}

        def with_bases(group: str) -> Pins:
            names = [*GROUPS[group], group]
            return Resolver(self.network, arch, cache_first=True).resolve(
                {name: groups[name] for name in names},
                constraints=exact(versions(joint)),
                excluded=self.excluded(variant.device, arch, names),
                cut={**cut, **(_gpu_dependencies(joint) if variant.cpu_torch else {})},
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


def _keeping(layers: Sequence[Mapping[str, str]], resolve: Callable[[Mapping[str, str]], Pins]) -> Pins:
    """uv may give up one preference for another. A layer whose pins have moved is tried again with them fixed."""
    held: dict[str, str] = {}
    joint = resolve(held)
    for layer in layers:
        if any(joint[name].version != layer[name] for name in joint.keys() & layer.keys()):
            try:
                joint = resolve({**held, **layer})
            except NoSolution:  # The release demands the change.
                continue
        held |= layer
    return joint


def with_earlier_hashes(pins: Pins, kept: Pins) -> Pins:
    """A pin that stays keeps its hashes: a file that appears on the index later is not trusted unasked."""
    same = {n: old for n, old in kept.items() if n in pins and pins[n].version == old.version and old.hashes}
    for name, old in same.items():
        if set(old.hashes).isdisjoint(pins[name].hashes):
            raise ToolError(
                f"No file now offered for {name} {old.version} has a hash that the lock holds.",
                f"If you trust the new files, add --upgrade-package {name}=={public(old.version)}.",
            )
    return pins | {name: replace(pins[name], hashes=old.hashes) for name, old in same.items()}


def _gpu_dependencies(joint: Pins) -> dict[str, list[str]]:
    """What PyPI's torch family needs and the +cpu builds do not."""
    gpu = [name for name in joint if name == "triton" or name.startswith(("cuda-", "nvidia-"))]
    return dict.fromkeys(TORCH_FAMILY, gpu)
