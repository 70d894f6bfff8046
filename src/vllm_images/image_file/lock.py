"""`vllm-images lock` for an image file.

Its lock is a folder of ordinary locks, with the file's choices in them, so a build needs nothing else.
"""

import json
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_images import ui
from vllm_images.image_file import base_key, carry, check, files, metadata, model_table, packages, repair
from vllm_images.image_file import stock as stocks
from vllm_images.image_file.model import ImageFile
from vllm_images.image_file.solve import Problem
from vllm_images.image_file.stock import Files, Locked, installed
from vllm_images.image_file.summary import Summary
from vllm_images.image_file.wanted import Wanted, read_wanted
from vllm_images.lock import lockfile, store
from vllm_images.lock import upgrade as upgrading
from vllm_images.lock.give_way import FOR_TESTS
from vllm_images.lock.index import Index
from vllm_images.lock.model import Pins, public, versions
from vllm_images.lock.resolver import Resolver
from vllm_images.lock.solve import with_earlier_hashes
from vllm_images.network import host_network
from vllm_tools.plan.additions import RECORD, Local, read_record, read_text, record_text, sealed
from vllm_tools.plan.pins import read_release
from vllm_tools.spec import protected
from vllm_tools.spec.changes import FROM_IMAGE_FILE
from vllm_tools.spec.devices import Variant, device_named
from vllm_tools.spec.errors import ToolError

ADDITIONS = Path(FROM_IMAGE_FILE).stem


@dataclass
class _Locker:
    wanted: Wanted
    upgrades: dict[str, str]
    upgrade_all: bool
    scratch: Path
    earlier: ImageFile
    """With a readable copy of the lock as it was."""

    def __post_init__(self) -> None:
        self.file, self.arch = self.wanted.file, self.wanted.file.arch
        self.network = host_network()
        self.resolver = Resolver(self.network, self.arch)
        self.tree = cache(lambda release: Index(self.network).tree(release, self.file.source))
        self.releases: dict[str, dict[str, Any]] = {}
        """Each release.json. The variants of a release share one, and each has it in its digest."""
        self.locked = {"vllm"}
        self.summary = Summary()
        records = map(read_record, check.folders(self.earlier))
        earlier: dict[str, Local] = {name: each for r in records if r for name, each in r["local"].items()}
        self.packages = packages.gather(self.wanted, self.resolver, self.scratch, earlier, self._is_free)

    def _is_free(self, name: str) -> bool:
        return self.upgrade_all or name in self.upgrades

    def _earlier(self, variants: Iterable[Variant]) -> list[Locked]:
        names = {variant.name for variant in variants}
        return [Locked.read(at, self.arch) for at in check.folders(self.earlier) if at.name in names]

    def variant(self, variant: Variant) -> dict[str, str]:
        """The text of each of its files, by its path in the lock."""
        own = self._earlier([variant])
        # After a change of `sources`, the upgrades and additions come from the device's other variant.
        earlier = own or self._earlier(device_named(variant.device).variants.values())
        upgrade = self.upgrades.get("vllm", "" if self.upgrade_all and self.file.follows_latest else None)
        release = carry.release(self.wanted, variant, own, upgrade, self.resolver)
        facts, of_stock = stocks.find(self.wanted, variant, release, own, self.upgrade_all, self.scratch)
        facts, base = self.releases.setdefault(release, facts), installed(of_stock)
        old = max(
            earlier[::-1], key=lambda each: each.release == release, default=Locked(release, {}, of_stock, {})
        )
        start = carry.pins(self.wanted, release if own else None, base, earlier)
        kept = {name: pin for name, pin in start.items() if not self._is_free(name)}
        problem = Problem(
            resolver=self.resolver,
            variant=variant,
            stock=base,
            upgrades={name: range_ for name, range_ in self.upgrades.items() if name != "vllm"},
            wanted=self.wanted,
            release=facts,
            tree=self.tree(release),
            tested=of_stock["test"],
            preferred=versions(kept),
            packages=self.packages,
            scratch=self.scratch,
        )
        upgraded = carry.upgraded(earlier)
        with ui.step(f"Resolving {self.file.path.name} for {variant.name}, on vLLM {release}"):
            solved = problem.solve(carry.least(start, installed(old.files), upgraded))
        self.locked |= solved.keys() | self.packages.keys()
        parts = self._split(problem, of_stock, self._hashed(solved, base, kept))
        parts |= self._build_tools(problem, parts[ADDITIONS], old.files)
        now = {name: version for name, version in versions(solved).items() if version}
        upgraded |= {name: now[name] for name in now.keys() & self.upgrades.keys()}
        record = {
            "inputs": self.wanted.stamp(),
            "local": self._local(base),
            "overrides": problem.overrides(solved),
            "upgraded": {name: upgraded[name] for name in sorted(upgraded.keys() & now.keys())},
            "stock": stocks.differences(of_stock, parts),
        }
        self._tell(problem, old, Locked(release, record, parts, of_stock))
        record = sealed(record, {f"{name}.txt": part for name, part in parts.items()}, facts)
        texts = {
            f"{name}.txt": lockfile.render("", variant.name, name, {self.arch: parts[name]}) for name in parts
        }
        texts = {
            f"{variant.name}/{name}": text for name, text in (texts | {RECORD: record_text(record)}).items()
        }
        texts["release.json"] = json.dumps(facts, indent=2) + "\n"
        return {f"{release}/{name}": text for name, text in texts.items()}

    def _tell(self, problem: Problem, old: Locked, new: Locked) -> None:
        variant, now = problem.variant.name, versions(installed(new.files))
        self.summary.compare(variant, old, new, problem.why_older)
        for name, version in new.record["upgraded"].items():
            if Version(now[name]) < Version(version):
                self.summary.note(variant, f"Your upgrade of {name} to {version} does not hold")
        for need in (need for each in new.record["overrides"].values() for need in each["ranges"]):
            self.summary.note(variant, f"overridden: {need}")

    def _local(self, stock: Pins) -> dict[str, Local]:
        records = {}
        for name, package in sorted(self.packages.items()):
            replaces = name in ("vllm", "triton", *stock)
            if replaces and not package.is_wheel:
                cause = f"{package.source.text} would replace the locked {name}, and is not a wheel"
                raise self.file.fault(
                    cause, "Build it with `uv build --wheel`, and name the wheel in `packages`."
                )
            records[name] = package.record(replaces)
        return records

    def _split(self, problem: Problem, of_stock: Files, pins: Pins) -> Files:
        """A stock package stays in its file, and a new protected one goes beside torch. The rest are additions."""
        new = pins.keys() - problem.stock.keys() - problem.facts.left_out.keys()
        beside_torch = {name: pins[name] for name in new if protected.is_protected(name, problem.facts)}
        early = problem.stock.keys() | beside_torch.keys()
        parts = {ADDITIONS: {name: pin for name, pin in pins.items() if name not in early}}
        for group in self.wanted.groups:
            parts[group] = {name: pins[name] for name in of_stock[group] if name in pins}
        parts["runtime"] |= beside_torch
        for group in FOR_TESTS:
            tests = of_stock[group]
            moved = {name for name in tests.keys() & pins.keys() if pins[name].version != tests[name].version}
            for name in sorted(moved):
                old, version = tests[name].version, pins[name].version
                line = f"vLLM's tests pin {name} {old}, which gives way to {version}"
                self.summary.note(problem.variant.name, line)
            # An addition is installed after the tests' packages and replaces theirs, so their layer can stay.
            parts[group] = {name: pin for name, pin in tests.items() if name not in moved & early}
        return parts

    def _hashed(self, solved: Pins, stock: Pins, kept: Pins) -> Pins:
        """A stock pin that stays is copied exactly, so that its layer stays the stock image's."""
        same = {
            name: replace(stock[name], via=solved[name].via if name in solved else frozenset())
            for name in stock
            if name in self.packages
            or (name in solved and solved[name].version == public(stock[name].version))
        }
        new = {name: pin for name, pin in solved.items() if name not in same and name not in self.packages}
        for name in (name for name in new if name in stock and "+" in stock[name].version):
            raise self.file.fault(
                f"{name} would move to {new[name].version}, and PyPI has no +cpu build of it",
                f"Add the path or URL of the {name} {new[name].version}+cpu wheel to `packages`.",
            )
        pins = same | with_earlier_hashes(self.resolver.hashed(new), kept)
        given = (*self.wanted.entries, *self.wanted.constraints)
        for entry in (entry for entry in given if entry.hashes and entry.name in pins):
            if not (both := entry.hashes.intersection(pins[entry.name].hashes)):
                cause = (
                    f"{entry.where} gives hashes for {entry.name}, and no file for this image has one of them"
                )
                raise self.file.fault(cause, "Check the index, or add the hash of the Linux wheel there.")
            pins[entry.name] = (
                pins[entry.name] if entry.name in same else replace(pins[entry.name], hashes=both)
            )
        return pins

    def _build_tools(self, problem: Problem, additions: Pins, before: Files) -> Files:
        """Each source package gets its own. A protected one, such as torch, is taken from the image."""
        sources = {name: each.path for name, each in self.packages.items() if not each.is_wheel}
        for name, pin in additions.items():
            if pin.sdist_only:
                sources[name] = files.download(
                    metadata.file_url(self.network, name, pin.version, self.arch), self.network
                )
        in_image = [
            "vllm",
            *problem.excluded,
            *(n for n in problem.stock if protected.is_protected(n, problem.facts)),
        ]
        tools = {}
        for name, source in sorted(sources.items()):
            kept = {n: p for n, p in before.get(f"build/{name}", {}).items() if not self._is_free(n)}
            lines = metadata.build_requirements(source) + [
                str(e.requirement) for e in self.wanted.build_tools
            ]
            pins = self.resolver.resolve({"runtime": lines}, preferences=versions(kept), excluded=in_image)
            pins = {n: replace(pin, via=pin.via - {"vllm"}) for n, pin in pins.items()}
            tools[name] = with_earlier_hashes(self.resolver.hashed(pins), kept)
            self.locked |= tools[name].keys()
        return {f"build/{name}": pins for name, pins in tools.items()}


def _device(locker: _Locker, device: str) -> dict[str, str]:
    """A variant that has never been locked, and cannot be, does not block the other."""
    texts: dict[str, str] = {}
    failures = {}
    for variant in check.variants(locker.file, device):
        try:
            texts |= locker.variant(variant)
        except ToolError as error:
            lasting = error.code in ("no-lock", "no-solution", "bad-image-file")
            if not lasting or variant.name in check.held_releases(locker.file):
                raise
            failures[variant.name] = error
    for name, failure in failures.items():
        if not texts:
            raise failure
        ui.warn(f"{name} is not locked. {failure.cause} {failure.fix}")
    return texts


def _as_it_is(file: ImageFile, device: str) -> dict[str, str]:
    names = {variant.name for variant in check.variants(file, device)}
    folders = [folder for folder in check.folders(file) if folder.name in names]
    kept = [path for folder in folders for path in (*folder.rglob("*.*"), folder.parent / "release.json")]
    return {path.relative_to(file.lock).as_posix(): read_text(path) for path in kept if path.is_file()}


def lock_file(
    file: ImageFile,
    device: str | None = None,
    upgrade: Sequence[str] = (),
    upgrade_all: bool = False,
    markdown: bool = False,
) -> None:
    wanted, upgrades = read_wanted(file), upgrading.parse(upgrade)
    if file.lock.exists() and not (
        file.lock.is_dir() and all(_is_ours(each) for each in file.lock.glob("[!.]*"))
    ):
        raise file.fault(f"{file.lock} is not a lock that this command wrote", "Move it away.")
    with store.exclusive(file.lock.absolute()), tempfile.TemporaryDirectory(prefix="vllm-images-") as scratch:
        earlier = repair.salvaged(file, Path(scratch, "earlier"))
        locker = _Locker(wanted, upgrades, upgrade_all, Path(scratch), earlier)
        if file.release and "vllm" in upgrades.keys() - locker.packages.keys():
            fix = 'Name another release there, or write release = "latest".'
            raise file.fault(f"`release` holds vLLM at {file.release}", fix)
        texts = model_table.lock_texts(
            earlier, locker.network, upgrade_all, partial(locker.summary.note, "model")
        )
        for path, text in list(texts.items()):
            texts[f"{path.rpartition('/')[0]}/{check.MODEL_DIGEST}"] = check.model_digest(text) + "\n"
        texts |= base_key.lock_texts(file, upgrade_all, partial(locker.summary.note, "base"))
        for name in check.devices(file):
            texts |= _as_it_is(file, name) if device not in (None, name) else {}
        for release in {path.partition("/")[0] for path in texts}:
            with suppress(ToolError):
                locker.releases[release] = read_release(file.lock, release)
        for name in [device] if device else check.devices(file):
            texts |= _device(locker, name)
        upgrading.require_locked(upgrades, locker.locked)
        changed = store.write(file.lock.absolute(), texts)
    for line in locker.summary.lines():
        ui.say(line)
    if markdown:
        print(locker.summary.markdown(file.lock.name))
    ui.say(f"Wrote {file.lock}" if changed else f"{file.lock} is up to date")


def _is_ours(folder: Path) -> bool:
    return folder.is_dir() and (
        folder.name[0].isdigit() or folder.name in (base_key.FOLDER, model_table.FOLDER)
    )
