"""Resolves on top of a stock lock's pins: the extras that may change none of them, and an image file."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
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


@dataclass(frozen=True)
class OnTop(ABC):
    """For one variant and architecture."""

    resolver: Resolver
    variant: Variant
    stock: Pins
    """What the image has installed beneath."""
    upgrades: dict[str, str]

    @property
    @abstractmethod
    def entries(self) -> list[Entry]:
        """Every direct requirement, for saying what holds a pin."""

    @abstractmethod
    def _attempt(self, *more: str) -> Pins:
        """One resolution, with these constraints too."""

    @abstractmethod
    def _conflict(self, error: NoSolution) -> Exception: ...

    def _resolved(self) -> Pins:
        try:
            return self._attempt()
        except NoSolution as error:
            raise self._conflict(error) from None

    def _needed(self, pins: Pins) -> Pins:
        """The resolver sees PyPI's torch. The variant's own build of it needs only what the stock lock holds."""
        stock = versions(self.stock)
        own = {name for name in pins.keys() & TORCH_FAMILY if pins[name].version in ("", stock.get(name))}
        needed = [name for name, pin in pins.items() if any(by.partition("[")[0] == "vllm" for by in pin.via)]
        for asker in needed:
            brought = (name for name, pin in pins.items() if asker in pin.via and name not in needed)
            needed += [name for name in brought if name in stock or asker not in own]
        return {name: pins[name] for name in needed if name != "vllm"}

    def _check_upgrades(self, before: Mapping[str, str], pins: Pins) -> None:
        for name in sorted(pins.keys() & self.upgrades.keys()):
            if pins[name].version and not self.upgrades[name]:
                upgrading.check_moved(
                    name, before.get(name), pins[name].version, self.entries, self.resolver, self._attempt
                )


@dataclass(frozen=True)
class _Extra(OnTop):
    solver: Solver
    group: str
    files: dict[str, Pins]
    """The pins of each file that is locked so far."""

    @property
    def arch(self) -> str:
        return self.resolver.arch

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
        return self.resolver.resolve(
            {self.group: [*map(inputs.from_pypi, self.entries), *unbounded]},
            constraints=[*more, *exact(versions(self.settled)), *map("".join, self.solver.upgrades.items())],
            preferences=self._preferred(),
            excluded=[*self.solver.excluded(self.variant.device, self.arch, []), *extra.left_out],
            cut={**extra.ignored_ranges, **libraries.cut(self.solver.raised[self.variant.device, self.arch])},
        )

    def _conflict(self, error: NoSolution) -> Exception:
        """A version that the user asked for, and that only this extra rules out, is the user's error."""
        own = {name: text for name, text in self.upgrades.items() if name not in self.settled}
        upgrading.explain_conflict(own, self.entries, self.resolver)
        is_users = any(text and name in error.said for name, text in own.items())
        return error if is_users else inputs.Unavailable(error.cause)

    def solve(self) -> Pins:
        needed = {name: pin for name, pin in self._needed(self._resolved()).items() if name not in self.stock}
        settled = self.settled
        new = {name: pin for name, pin in needed.items() if name not in settled}
        if self.arch == ARCHES[0]:
            self._check_upgrades(versions(self.solver.previous.get((self.variant.name, self.arch), {})), new)
        hashed = self.resolver.hashed(new) if new else {}
        available = settled | with_earlier_hashes(hashed, self.solver.trusted(self.variant, self.arch))
        return {name: replace(available[name], via=pin.via) for name, pin in needed.items()}


def add_extras(solver: Solver, solution: Solution, groups: Collection[str]) -> None:
    """An extra that does not fit is left out with a warning, so that it never holds a pin of the stock image."""
    for variant in (variant for variant in solver.variants if (variant.name, variant.arches[0]) in solution):
        for group in (
            group for group, extra in ON_TOP.items() if variant.device in extra.devices and group in groups
        ):
            problems = []
            for arch in variant.arches:
                files, resolver = solution[variant.name, arch], Resolver(solver.network, arch)
                problems.append(
                    _Extra(resolver, variant, files["runtime"], solver.upgrades, solver, group, files)
                )
            try:
                solved = [problem.solve() for problem in problems]
            except inputs.Unavailable as error:
                ui.warn(f"The extra {group.removeprefix('extra-')} is not locked for {variant.name}. {error}")
                continue
            for problem, pins in zip(problems, solved, strict=True):
                problem.files[group] = pins
