"""Resolves an image file's packages on top of one variant's stock lock."""

import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_images.image_file import metadata
from vllm_images.image_file.packages import Package
from vllm_images.image_file.wanted import Wanted, unprotected
from vllm_images.lock import inputs, libraries, upgrade
from vllm_images.lock.model import VLLM_EXTRAS, Pins, public, versions
from vllm_images.lock.resolver import NoSolution, Resolver, exact
from vllm_images.lock.tree import Tree
from vllm_tools.spec import extras, protected
from vllm_tools.spec.devices import Variant
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import Facts
from vllm_tools.spec.platform import image_environment
from vllm_tools.spec.requirements import Entry

# The resolver's labels for the requirements that do not come from a package.
_FILE, _STOCK = "vllm[file]", "vllm[stock]"


@dataclass(frozen=True)
class Problem:
    wanted: Wanted
    variant: Variant
    release: dict[str, Any]
    tree: Tree
    stock: Pins
    """The stock lock's runtime and chosen extras."""
    tested: Pins
    preferred: dict[str, str]
    upgrades: dict[str, str]
    packages: dict[str, Package]
    resolver: Resolver
    scratch: Path
    _published: dict[str, list[Requirement]] = field(default_factory=dict)

    @cached_property
    def extras(self) -> list[str]:
        return extras.with_included(self.wanted.file.listed("extras"))

    @cached_property
    def facts(self) -> Facts:
        """The release's list is for both architectures: what the tests install on this one is not left out."""
        listed = self.release["left_out"].get(self.variant.name, {}) | extras.left_out_by(self.extras)
        present = self.tested.keys() - {"triton"}
        return Facts.of_lock(self.variant.device, {name: listed[name] for name in listed.keys() - present})

    def is_guarded(self, name: str) -> bool:
        lifted = any(fnmatch(name, pattern) for pattern in unprotected(self.wanted.file))
        return protected.is_protected(name, self.facts) and not lifted and name not in self.packages

    @cached_property
    def excluded(self) -> list[str]:
        """Left out on purpose. A Triton of the user's own stands for any version."""
        triton = ["triton"] if self.variant.device == "cpu" or "triton" in self.packages else []
        return [*triton, *filter(self.is_guarded, self.facts.left_out)]

    def _vllm_entries(self, group: str) -> list[Entry]:
        extra = group.removeprefix("extra-") if group != "runtime" else ""
        if not (own := self.packages.get("vllm")):
            found = inputs.vllm_entries(self.tree, self.variant.device, group)
            found = [entry for entry in found if entry.applies_to(self.resolver.arch)]
            return [entry for entry in found if extra or entry.name in self.stock]
        environment = image_environment(self.resolver.arch) | {"extra": extra}
        return [
            Entry(each, frozenset(), own.path.name)
            for each in metadata.wheel_requirements(own.path)
            if (each.marker.evaluate(environment) if each.marker else not extra)
            and not (each.url and each.name == "triton")
        ]

    @cached_property
    def vllm(self) -> tuple[str, str]:
        """Its version, and a requirement for a wheel that has only its metadata, as PyPI can meet that."""
        version = self.packages["vllm"].version if "vllm" in self.packages else self.release["release"]
        lines = ["Metadata-Version: 2.1", "Name: vllm", f"Version: {public(version)}"]
        for extra in ("", *VLLM_EXTRAS):
            lines += [f"Provides-Extra: {extra}"] if extra else []
            for entry in self._vllm_entries(f"extra-{extra}" if extra else "runtime"):
                marker = f' ; extra == "{extra}"' if extra else ""
                lines.append(f"Requires-Dist: {inputs.from_pypi(entry).partition(';')[0]}{marker}")
        stem = f"vllm-{public(version)}"
        wheel = self.scratch / self.variant.name / f"{stem}-py3-none-any.whl"
        wheel.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        chosen = ",".join(name for name in self.extras if name in VLLM_EXTRAS)
        return version, f"vllm[{chosen}] @ {wheel.as_uri()}"

    @cached_property
    def own_entries(self) -> list[Entry]:
        found = [
            entry for group in self.wanted.groups for entry in inputs.own_entries(self.variant.device, group)
        ]
        found += [
            entry for group in self.wanted.groups for entry in inputs.connector_entries(self.tree, group)
        ]
        return [entry for entry in found if entry.name in self.stock and entry.applies_to(self.resolver.arch)]

    @cached_property
    def entries(self) -> list[Entry]:
        """Every direct requirement, for saying what holds a pin."""
        of_vllm = [entry for group in self.wanted.groups for entry in self._vllm_entries(group)]
        fixes = libraries.entries(self._raised_in_stock)
        return [*of_vllm, *self.own_entries, *fixes, *self.wanted.entries, *self.wanted.overrides]

    def _refuse_protected(self) -> None:
        for entry in (*self.wanted.entries, *self.wanted.overrides):
            name, specifier = entry.name, entry.requirement.specifier
            have = (
                self.vllm[0] if name == "vllm" else self.stock[name].version if name in self.stock else None
            )
            if have and specifier.contains(have, prereleases=True):
                continue
            if name == "vllm" or (name == "triton" and self.variant.device == "cpu"):
                fix = "Set `release`, or put the wheel's" if name == "vllm" else "Put triton-cpu's"
                fix += " path or URL in `packages`, and remove this entry."
            elif self.is_guarded(name):
                fix = f'Remove the entry, or accept the risk with unprotect = ["{name}"].'
            else:
                continue
            cause = f"{entry.where} asks for {entry.requirement}, and {name} is protected"
            raise ToolError(f"{cause}: {protected.reason(name, self.facts)}.", fix, code="protected-package")

    def _raised(self, pins: Pins) -> dict[str, str]:
        """The least versions that replace the pins of this torch, unless the file has chosen its own."""
        if self.variant.device != "cuda" or "torch" not in pins:
            return {}
        own = self.packages.get("torch")
        torch = own.requirement if own else f"torch=={pins['torch'].version}"
        overrides = [str(entry.requirement) for entry in self.wanted.overrides]
        of_torch = self.resolver.resolve({"runtime": [torch]}, excluded=self.excluded, overrides=overrides)
        chosen = {*self.packages, *(entry.name for entry in self.wanted.overrides)}
        return libraries.raised(self.tree, {name: of_torch[name] for name in of_torch.keys() - chosen})

    @cached_property
    def _raised_in_stock(self) -> dict[str, str]:
        return self._raised(self.stock)

    def _attempt(self, *more: str) -> Pins:
        """Another torch has other pins, so other libraries may need to be raised."""
        pins = self._attempt_with(self._raised_in_stock, more)
        moved = "torch" in pins and not self._is_stock("torch", pins["torch"].version)
        if moved and (raised := self._raised(pins)) != self._raised_in_stock:
            return self._attempt_with(raised, more)
        return pins

    def _attempt_with(self, raised: dict[str, str], more: Sequence[str]) -> Pins:
        stock = versions(self.stock) | libraries.preferred(raised, versions(self.stock))
        guarded = {name: stock[name] for name in self.stock if self.is_guarded(name)}
        preferred = guarded | self.preferred
        preferred |= libraries.preferred(raised, stock | preferred, self.upgrades)
        direct = [*self.own_entries, *libraries.entries(raised)]
        # Another torch, or another vLLM, brings the versions of the protected packages that it needs.
        follows = "vllm" in self.packages or not self.is_guarded("torch")
        local = [each.requirement for name, each in self.packages.items() if name not in ("vllm", "triton")]
        overridden = {entry.name for entry in self.wanted.overrides}
        roots = [str(entry.requirement) for entry in (*self.wanted.entries, *self.wanted.overrides)]
        kept = self.stock.keys() - self.packages.keys() - (guarded.keys() if follows else set())
        return self.resolver.resolve(
            {
                "runtime": [self.vllm[1], *(str(entry.requirement) for entry in direct)],
                "file": [*roots, *local],
                "stock": sorted(kept),
            },
            constraints=[*more, *(name + specifier for name, specifier in self.upgrades.items())]
            + [str(entry.requirement) for entry in self.wanted.constraints]
            + ([] if follows else exact(guarded)),
            preferences=preferred,
            excluded=self.excluded,
            cut={**extras.ignored_ranges(self.extras), **libraries.cut(raised)},
            overrides=[str(entry.requirement) for entry in self.wanted.overrides]
            + [
                self.packages[name].requirement
                for name in self.packages.keys() & self.stock.keys() - overridden
                if name != "triton"
            ],
        )

    def _conflict(self, error: NoSolution) -> ToolError:
        asked = {
            entry.name: str(entry.requirement.specifier) for entry in self.wanted.entries
        } | self.upgrades
        overridden = {entry.name for entry in self.wanted.overrides}
        ordinary = {name: text for name, text in asked.items() if not self.is_guarded(name)}
        entries = [e for e in self.entries if e.name not in overridden or e in self.wanted.overrides]
        upgrade.explain_conflict(ordinary, entries, self.resolver)
        said = re.sub(r"\S*" + re.escape(str(self.scratch)) + r"\S*/", "", error.said)
        return ToolError(
            f"The packages of {self.wanted.file.path} cannot all be installed. uv says:\n{said}",
            "Ask for versions that they allow, or name the version that you want under `overrides`. "
            "A protected package, such as torch, also needs an entry under `unprotect`.",
            code="no-solution",
        )

    def _resolved(self, floors: Sequence[str]) -> Pins:
        with suppress(NoSolution):  # The image file has changed too, and asks for something older.
            if floors:
                return self._attempt(*floors)
        try:
            return self._attempt()
        except NoSolution as error:
            raise self._conflict(error) from None

    def solve(self, floors: Sequence[str]) -> Pins:
        """Every package of vllm-openai but vLLM. One from a file has no version here."""
        self._refuse_protected()
        pins = self._resolved(floors)
        pins = {name: pins[name] for name in self._needed(pins) if name != "vllm"}
        named = (*self.wanted.entries, *self.wanted.overrides)
        extras.refuse_unusable(versions(pins), {entry.name for entry in named if entry.pinned})
        return {
            name: replace(pin, via=frozenset(self._labels(pin.via & {*pins, "vllm", _FILE})))
            for name, pin in pins.items()
        }

    def _labels(self, askers: Iterable[str]) -> Iterator[str]:
        return ("the image file" if name == _FILE else name for name in askers)

    def _needed(self, pins: Pins) -> list[str]:
        """The resolver sees PyPI's torch. The variant's own build of it needs only what the stock lock holds."""

        def brings(asker: str, name: str) -> bool:
            same_build = asker in self.stock and (
                asker in self.packages or pins[asker].version == public(self.stock[asker].version)
            )
            return name in self.stock or not (same_build and protected.is_protected(asker, self.facts))

        needed = [name for name, pin in pins.items() if pin.via & {_FILE, _STOCK, "vllm"}]
        for asker in needed:
            needed += [
                n for n, pin in pins.items() if asker in pin.via and n not in needed and brings(asker, n)
            ]
        return needed

    def check_upgrades(self, before: dict[str, str], pins: Pins) -> None:
        for name in sorted(self.upgrades.keys() & pins.keys() - self.packages.keys()):
            if not self.upgrades[name]:
                overridden = [entry for entry in self.wanted.overrides if entry.name == name]
                entries = overridden or self.entries
                upgrade.check_moved(
                    name, before.get(name), pins[name].version, entries, self.resolver, self._attempt
                )

    def _requirements_of(self, asker: str, pins: Pins) -> tuple[str, Sequence[Requirement]]:
        if asker == "vllm":
            return self.vllm[0], [
                e.requirement for group in self.wanted.groups for e in self._vllm_entries(group)
            ]
        if own := self.packages.get(asker):
            return own.version, metadata.wheel_requirements(own.path) if own.is_wheel else []
        version = pins[asker].version
        if asker not in self._published:
            network, arch = self.resolver.network, self.resolver.arch
            self._published[asker] = metadata.published_requirements(network, asker, version, arch)
        return version, self._published[asker]

    def _in_force(
        self, asker: str, name: str, pins: Pins, seen: Collection[str] = ()
    ) -> Iterator[tuple[str, Requirement]]:
        """What `asker` requires of `name`, each after a label such as "cuda-toolkit[cublas] 13.0.3"."""
        version, requirements = self._requirements_of(asker, pins)
        environment = image_environment(self.resolver.arch)
        for each in (each for each in requirements if canonicalize_name(each.name) == name):
            if asker == "vllm" or not each.marker or each.marker.evaluate(environment | {"extra": ""}):
                yield f"{asker} {version}", each
            elif asker not in seen:
                for extra in self._extras_of(asker, pins, {*seen, asker}):
                    if each.marker.evaluate(environment | {"extra": extra}):
                        yield f"{asker}[{extra}] {version}", each

    def _extras_of(self, name: str, pins: Pins, seen: Collection[str]) -> set[str]:
        """Those that the file or another package asks for, and those that they include."""
        asked = [entry.requirement for entry in self.entries if entry.name == name]
        asked += [Requirement(self.packages[name].requirement)] if name in self.packages else []
        for asker in pins[name].via & pins.keys():
            asked += [each for _, each in self._in_force(asker, name, pins, seen)]
        found = [extra for each in asked for extra in each.extras]
        own = [each for each in self._requirements_of(name, pins)[1] if canonicalize_name(each.name) == name]
        for extra in found:
            environment = image_environment(self.resolver.arch) | {"extra": extra}
            for each in own:
                found += each.extras - set(found) if each.marker and each.marker.evaluate(environment) else ()
        return set(map(canonicalize_name, found))

    def overrides(self, pins: Pins) -> dict[str, dict[str, Any]]:
        """For each package that is outside a declared range, or is protected and has changed: why that matters."""
        found = {}
        replaced = self.packages.keys() & self.stock.keys()
        named = {entry.name for entry in self.wanted.overrides} | replaced
        for name, pin in sorted(pins.items()):
            version = self.packages[name].version if name in self.packages else pin.version
            ranges = set()
            for asker in pin.via & {*pins, "vllm"} if name in named else ():
                ranges |= {
                    f"{label} needs {name}{each.specifier}"
                    for label, each in self._in_force(asker, name, pins)
                    if not each.specifier.contains(version, prereleases=True)
                    and not each.specifier.contains(self._stock_version(name, version), prereleases=True)
                    and not (name in replaced and f"=={public(version)}" in str(each.specifier))
                }
            lifted = (
                protected.is_protected(name, self.facts)
                and not self.is_guarded(name)
                and name not in replaced
            )
            if ranges or (lifted and name not in self.packages and not self._is_stock(name, version)):
                found[name] = {"version": version, "ranges": sorted(ranges)}
        return found

    def _is_stock(self, name: str, version: str) -> bool:
        return name in self.stock and public(self.stock[name].version) == version

    def _stock_version(self, name: str, version: str) -> str:
        """With its +cpu, if `version` is the stock one."""
        return self.stock[name].version if self._is_stock(name, version) else version
