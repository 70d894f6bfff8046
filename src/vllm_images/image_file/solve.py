"""Resolves an image file's packages on top of one variant's stock lock."""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_images.image_file import metadata
from vllm_images.image_file.packages import Package
from vllm_images.image_file.wanted import Wanted, unprotected
from vllm_images.lock import inputs, libraries, upgrade
from vllm_images.lock.model import VLLM_EXTRAS, Pins, public, versions
from vllm_images.lock.on_top import OnTop
from vllm_images.lock.resolver import NoSolution, exact
from vllm_images.lock.tree import Tree
from vllm_tools.common.wheel.archive import wheel_requirements
from vllm_tools.spec import extras, protected
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import Facts
from vllm_tools.spec.platform import image_environment
from vllm_tools.spec.requirements import Entry


@dataclass(frozen=True)
class Problem(OnTop):
    """`stock` is the stock lock's runtime and chosen extras."""

    wanted: Wanted
    release: dict[str, Any]
    tree: Tree
    tested: Pins
    preferred: dict[str, str]
    packages: dict[str, Package]
    scratch: Path
    _reasons: dict[str, str] = field(default_factory=dict)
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
            for each in wheel_requirements(own.path)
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
    def _direct(self) -> list[Entry]:
        of_vllm = [entry for group in self.wanted.groups for entry in self._vllm_entries(group)]
        fixes = libraries.entries(self._raised_in_stock)
        return [*of_vllm, *self.own_entries, *fixes, *self.wanted.entries]

    @property
    def entries(self) -> list[Entry]:
        overridden = {entry.name for entry in self.wanted.overrides}
        in_force = (
            entry for entry in (*self._direct, *self.wanted.constraints) if entry.name not in overridden
        )
        return [*in_force, *self.wanted.overrides]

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

    def _said(self, error: NoSolution) -> str:
        return re.sub(r"\S*" + re.escape(str(self.scratch)) + r"\S*/", "", error.said)

    def _conflict(self, error: NoSolution) -> ToolError:
        asked = {entry.name: str(entry.requirement.specifier) for entry in self.wanted.entries}
        ordinary = {name: text for name, text in (asked | self.upgrades).items() if not self.is_guarded(name)}
        upgrade.explain_conflict(ordinary, self.entries, self.resolver)
        return ToolError(
            f"The packages of {self.wanted.file.path} cannot all be installed. uv says:\n{self._said(error)}",
            "Ask for versions that they allow, or name the version that you want under `overrides`. "
            "A protected package, such as torch, also needs an entry under `unprotect`.",
            code="no-solution",
        )

    def _kept_up(self, pins: Pins, least: Mapping[str, str]) -> Pins:
        """uv may give up one preference for another, so a pin that went down is tried again with a minimum."""
        for name in sorted(least):
            now = {each: pin.version for each, pin in pins.items() if pin.version}
            if name not in now or Version(now[name]) >= Version(least[name]):
                continue
            if self.is_guarded(name) and self._is_stock(name, now[name]):
                continue
            if self.upgrades.get(name):
                self._reasons[name] = "--upgrade-package asks for it"
            elif holders := upgrade.holders(name, least[name], self.entries):
                self._reasons[name] = "; ".join(holders)
            else:
                floors = {each: min(now[each], least.get(each, now[each]), key=Version) for each in now}
                try:
                    pins = self._attempt(*map(">=".join, (floors | {name: least[name]}).items()))
                except NoSolution as error:
                    self._reasons[name] = " ".join(self._said(error).partition("\n")[2].split()[1:])
        return pins

    def solve(self, least: Mapping[str, str]) -> Pins:
        """Every package of vllm-openai but vLLM, at `least` where it can be. One from a file has no version here."""
        self._refuse_protected()
        pins = self._needed(self._kept_up(self._resolved(), least))
        named = (*self.wanted.entries, *self.wanted.overrides)
        extras.refuse_unusable(versions(pins), {entry.name for entry in named if entry.pinned})
        self._check_upgrades(least, pins)
        labels = {name: name for name in (*pins, "vllm")} | {"vllm[file]": "the image file"}
        return {
            name: replace(pin, via=frozenset(labels[asker] for asker in pin.via & labels.keys()))
            for name, pin in pins.items()
        }

    def why_older(self, name: str, version: str) -> str:
        if name == "vllm" or name in self.packages:
            return "the image file asks for it"
        of_stock = f"the stock lock of vLLM {self.release['release']} has this version"
        is_stock = self._is_stock(name, public(version))
        return self._reasons.get(name) or (of_stock if is_stock else "the other packages need this version")

    def _requirements_of(self, asker: str, pins: Pins) -> tuple[str, Sequence[Requirement]]:
        if asker == "vllm":
            return self.vllm[0], [
                e.requirement for group in self.wanted.groups for e in self._vllm_entries(group)
            ]
        if own := self.packages.get(asker):
            return own.version, wheel_requirements(own.path) if own.is_wheel else []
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
        asked = [entry.requirement for entry in (*self._direct, *self.wanted.overrides) if entry.name == name]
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
