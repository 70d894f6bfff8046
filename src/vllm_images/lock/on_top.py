"""Locks the extras that go on top of a variant's other files, and may change none of their pins."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from vllm_images import ui
from vllm_tools.spec.devices import TORCH_FAMILY, Variant
from vllm_tools.spec.platform import ARCHES
from vllm_tools.spec.requirements import Entry

from . import inputs, libraries
from . import upgrade as upgrading
from .model import ON_TOP, Pins, Solution, versions
from .resolver import NoSolution, Resolver, exact
from .solve import Solver, with_earlier_hashes

# vLLM's own lock of the KV connectors, in requirements/test.
_TESTED = "kv_connectors_cuda"


def _not_only_for_torch(pins: Pins, group: str) -> Pins:
    """The resolver sees PyPI's torch. The variant's own build of it has all that it needs in the runtime."""
    askers = [f"vllm[{group.removeprefix('extra-')}]"]
    for asker in askers:
        if asker not in TORCH_FAMILY:
            askers += [name for name, pin in pins.items() if asker in pin.via and name not in askers]
    return {name: pin for name, pin in pins.items() if name in askers}


@dataclass(frozen=True)
class _Problem:
    """One extra, for one variant and architecture."""

    solver: Solver
    group: str
    variant: Variant
    arch: str
    files: dict[str, Pins]
    """The pins of each file that is locked so far."""

    @property
    def resolver(self) -> Resolver:
        return Resolver(self.solver.network, self.arch)

    @property
    def settled(self) -> Pins:
        return {name: pin for pins in self.files.values() for name, pin in pins.items()}

    @property
    def entries(self) -> list[Entry]:
        found = inputs.own_entries(self.variant.device, self.group)
        found += inputs.connector_entries(self.solver.tree, self.group)
        return [entry for entry in found if entry.applies_to(self.arch)]

    def _preferred(self) -> dict[str, str]:
        """Where vLLM gives a connector only a minimum, it was released with that version.

        A later one may have moved the modules that vLLM imports, as LMCache 0.5.7 has.
        """
        minimums = {
            entry.name: clause.version
            for entry in inputs.connector_entries(self.solver.tree, self.group)
            for clause in entry.requirement.specifier
            if clause.operator == ">="
        }
        carried = self.solver.carried(self.variant.device, self.arch)
        preferred = carried.preferred(minimums | self.solver.of_vllm(_TESTED))
        preferred |= versions(self.solver.kept(self.variant, self.arch))
        wanted = minimums if self.solver.upgrade_all else preferred
        return {name: preferred[name] for name in wanted if name not in self.solver.upgrades}

    def _attempt(self, *more: str) -> Pins:
        """A dependency whose range is ignored is cut from its package, and asked for with no version."""
        extra = ON_TOP[self.group]
        unbounded = [name for needs in extra.ignored_ranges.values() for name in needs]
        pins = self.resolver.resolve(
            {self.group: [*map(inputs.from_pypi, self.entries), *unbounded]},
            constraints=[*more, *exact(versions(self.settled)), *map("".join, self.solver.upgrades.items())],
            preferences=self._preferred(),
            excluded=[*self.solver.excluded(self.variant.device, self.arch, []), *extra.left_out],
            cut={**extra.ignored_ranges, **libraries.cut(self.solver.raised[self.variant.device, self.arch])},
        )
        return _not_only_for_torch(pins, self.group)

    def _check_upgrades(self, new: Pins) -> None:
        earlier = versions(self.solver.previous.get((self.variant.name, self.arch), {}))
        for name in sorted(new.keys() & self.solver.upgrades.keys()):
            if not self.solver.upgrades[name]:
                upgrading.check_moved(
                    name, earlier.get(name), new[name].version, self.entries, self.resolver, self._attempt
                )

    def _resolved(self) -> Pins:
        """A version that the user asked for, and that only this extra rules out, is the user's error."""
        try:
            return self._attempt()
        except NoSolution as error:
            own = {name: text for name, text in self.solver.upgrades.items() if name not in self.settled}
            upgrading.explain_conflict(own, self.entries, self.resolver)
            if any(text and name in error.said for name, text in own.items()):
                raise
            raise inputs.Unavailable(error.cause) from None

    def solve(self) -> Pins:
        needed = {name: pin for name, pin in self._resolved().items() if name not in self.files["runtime"]}
        settled = self.settled
        new = {name: pin for name, pin in needed.items() if name not in settled}
        if self.arch == ARCHES[0]:
            self._check_upgrades(new)
        hashed = self.resolver.hashed(new) if new else {}
        available = settled | with_earlier_hashes(hashed, self.solver.trusted(self.variant, self.arch))
        return {name: replace(available[name], via=pin.via) for name, pin in needed.items()}


def add_extras(solver: Solver, solution: Solution, groups: Collection[str]) -> None:
    """An extra that does not fit is left out with a warning, so that it never holds a pin of the stock image."""
    for variant in (variant for variant in solver.variants if (variant.name, variant.arches[0]) in solution):
        for group in (
            group for group, extra in ON_TOP.items() if variant.device in extra.devices and group in groups
        ):
            problems = [
                _Problem(solver, group, variant, arch, solution[variant.name, arch])
                for arch in variant.arches
            ]
            try:
                solved = [problem.solve() for problem in problems]
            except inputs.Unavailable as error:
                ui.warn(f"The extra {group.removeprefix('extra-')} is not locked for {variant.name}. {error}")
                continue
            for problem, pins in zip(problems, solved, strict=True):
                problem.files[group] = pins
