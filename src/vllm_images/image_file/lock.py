"""`vllm-images lock` for an image file.

Its lock is a folder of ordinary locks, with the file's choices in them, so a build needs nothing else.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_images import paths, ui
from vllm_images.image_file import check, files, metadata, model_table, packages, repair
from vllm_images.image_file.model import ImageFile
from vllm_images.image_file.solve import Problem
from vllm_images.image_file.wanted import Wanted, read_wanted
from vllm_images.lock import lockfile, reqfile, store
from vllm_images.lock import upgrade as upgrading
from vllm_images.lock.give_way import FOR_TESTS
from vllm_images.lock.index import Index
from vllm_images.lock.model import Pins, public, versions
from vllm_images.lock.resolver import Resolver
from vllm_images.lock.solve import with_earlier_hashes
from vllm_images.lock.tree import Tree
from vllm_images.network import host_network
from vllm_tools.plan.additions import RECORD, Local, read_record, read_text, record_text, sealed
from vllm_tools.plan.extras import checked_extras
from vllm_tools.plan.pins import read_release
from vllm_tools.spec import protected
from vllm_tools.spec.changes import FROM_IMAGE_FILE
from vllm_tools.spec.devices import Variant
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import read_file

ADDITIONS = Path(FROM_IMAGE_FILE).stem


def _pins(folder: Path, groups: Sequence[str], arch: str) -> Pins:
    found = (folder / f"{group}.txt" for group in groups)
    return reqfile.pins([entry for path in found if path.exists() for entry in read_file(path)], arch)


def _moves(before: Pins, after: Pins) -> Iterator[str]:
    for name in before.keys() | after.keys():
        old, new = (pins[name].version if name in pins else "none" for pins in (before, after))
        if old != new:
            yield f"{name}: {old} -> {new}"


@dataclass
class _Locker:
    wanted: Wanted
    upgrades: dict[str, str]
    upgrade_all: bool
    scratch: Path
    earlier: Path
    """A readable copy of the lock as it was."""

    def __post_init__(self) -> None:
        self.file, self.arch = self.wanted.file, self.wanted.file.arch
        self.network = host_network()
        self.resolver = Resolver(self.network, self.arch)
        self.trees: dict[str, Tree] = {}
        self.locked: set[str] = set()
        self.notes: dict[str, list[str]] = {}
        records = (read_record(path.parent) for path in sorted(self.earlier.glob(f"*/*/{RECORD}")))
        earlier: dict[str, Local] = {name: each for r in records if r for name, each in r["local"].items()}
        self.packages = packages.gather(self.wanted, self.resolver, self.scratch, earlier, self._is_free)

    def _is_free(self, name: str) -> bool:
        return self.upgrade_all or name in self.upgrades

    def _tree(self, release: str) -> Tree:
        if release not in self.trees:
            index = Index(self.network)
            overlay = (
                Tree.from_folder(self.file.beside(path)).files
                if (path := self.file.keys.get("source"))
                else {}
            )
            self.trees[release] = Tree(Tree.from_sdist(index.download(index.sdist(release))).files | overlay)
        return self.trees[release]

    def _stock_folder(self, variant: Variant) -> Path:
        release = self.file.release(variant, self.wanted.own_triton)
        root = paths.locks_holding(release)
        if not root or not (root / release / variant.name).is_dir():
            raise ToolError(
                f"vLLM {release} has no lock for {variant.name}. "
                f"Locked releases: {', '.join(paths.locked_releases())}.",
                f"Run `vllm-images lock {release} --device {variant.device}` first, or set `release` to one of those.",
                code="no-lock",
            )
        checked_extras(self.file.listed("extras"), variant.device, root / release / variant.name)
        return root / release / variant.name

    def variant(self, variant: Variant) -> dict[str, str]:
        """The text of each of its files, by its path in the lock."""
        folder = self._stock_folder(variant)
        inside = f"{folder.parent.name}/{variant.name}"
        target = self.earlier / inside
        release = read_release(folder.parents[1], folder.parent.name)
        stock = _pins(folder, self.wanted.groups, self.arch)
        before = _pins(target, [*self.wanted.groups, ADDITIONS], self.arch)
        earlier = self._carried_over(variant) | stock | before
        kept = {name: pin for name, pin in earlier.items() if not self._is_free(name)}
        problem = Problem(
            wanted=self.wanted,
            variant=variant,
            release=release,
            tree=self._tree(release["release"]),
            stock=stock,
            tested=_pins(folder, ["test"], self.arch),
            preferred=self._preferred(target, kept, stock),
            upgrades=self.upgrades,
            packages=self.packages,
            resolver=self.resolver,
            scratch=self.scratch,
        )
        solved = problem.solve(upgrading.floors(self.upgrades, self.upgrade_all, versions(earlier)))
        problem.check_upgrades(versions(earlier), solved)
        self.locked |= solved.keys() | self.packages.keys()
        pins, overrides = self._hashed(solved, stock, kept), problem.overrides(solved)
        record = {"inputs": self.wanted.stamp(), "local": self._local(stock), "overrides": overrides}
        parts = self._split(problem, folder, pins)
        parts |= self._build_tools(problem, parts[ADDITIONS], target)
        self._note(variant, _moves(before or stock, pins))
        self._note(variant, (f"overridden: {need}" for each in overrides.values() for need in each["ranges"]))
        record = sealed(record, {f"{name}.txt": part for name, part in parts.items()}, release)
        return {
            f"{folder.parent.name}/release.json": (folder.parent / "release.json").read_text("utf-8"),
            f"{inside}/{RECORD}": record_text(record),
            **{
                f"{inside}/{name}.txt": lockfile.render("", variant.name, name, {self.arch: part})
                for name, part in parts.items()
            },
        }

    def _carried_over(self, variant: Variant) -> Pins:
        """A new release brings its own tested versions, so only the additions come along from another."""
        folders = sorted(self.earlier.glob(f"*/{variant.name}"))
        return {name: pin for each in folders for name, pin in _pins(each, [ADDITIONS], self.arch).items()}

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

    def _split(self, problem: Problem, folder: Path, pins: Pins) -> dict[str, Pins]:
        """A stock package stays in its file, and a new protected one goes beside torch. The rest are additions."""
        new = pins.keys() - problem.stock.keys() - problem.facts.left_out.keys()
        beside_torch = {name: pins[name] for name in new if protected.is_protected(name, problem.facts)}
        early = problem.stock.keys() | beside_torch.keys()
        parts = {ADDITIONS: {name: pin for name, pin in pins.items() if name not in early}}
        for group in self.wanted.groups:
            parts[group] = {name: pins[name] for name in _pins(folder, [group], self.arch) if name in pins}
        parts["runtime"] |= beside_torch
        for group in FOR_TESTS:
            tests = _pins(folder, [group], self.arch)
            moved = {name for name in tests.keys() & pins.keys() if pins[name].version != tests[name].version}
            lines = (
                f"vLLM's tests pin {n} {tests[n].version}, which gives way to {pins[n].version}"
                for n in moved
            )
            self._note(problem.variant, lines)
            # An addition is installed after the tests' packages and replaces theirs, so their layer can stay.
            parts[group] = {name: pin for name, pin in tests.items() if name not in moved & early}
        return parts

    def _preferred(self, target: Path, kept: Pins, stock: Pins) -> dict[str, str]:
        """A package whose override has been removed goes back to the stock version."""
        record = read_record(target) or {"overrides": {}}
        ended = record["overrides"].keys() - {entry.name for entry in self.wanted.overrides}
        return versions(kept | {name: stock[name] for name in ended & stock.keys() & kept.keys()})

    def _note(self, variant: Variant, lines: Iterable[str]) -> None:
        for line in sorted(lines):
            self.notes.setdefault(line, []).append(variant.name)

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

    def _build_tools(self, problem: Problem, additions: Pins, target: Path) -> dict[str, Pins]:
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
            kept = {
                n: p for n, p in _pins(target, [f"build/{name}"], self.arch).items() if not self._is_free(n)
            }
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
            with ui.step(f"Resolving {variant.name} for {locker.arch}"):
                texts |= locker.variant(variant)
        except ToolError as error:
            lasting = error.code in ("no-lock", "no-solution", "bad-image-file")
            if not lasting or check.folder_of(locker.wanted, variant).exists():
                raise
            failures[variant.name] = error
    for name, failure in failures.items():
        if not texts:
            raise failure
        ui.warn(f"{name} is not locked. {failure.cause} {failure.fix}")
    return texts


def _as_it_is(file: ImageFile, device: str) -> dict[str, str]:
    folders = [
        each for variant in check.variants(file, device) for each in file.lock.glob(f"*/{variant.name}")
    ]
    kept = [path for folder in folders for path in (*folder.rglob("*.*"), folder.parent / "release.json")]
    return {path.relative_to(file.lock).as_posix(): read_text(path) for path in kept if path.is_file()}


def lock_file(
    file: ImageFile, device: str | None = None, upgrade: Sequence[str] = (), upgrade_all: bool = False
) -> None:
    wanted, upgrades = read_wanted(file), upgrading.parse(upgrade)
    if file.lock.exists() and not (
        file.lock.is_dir() and all(_is_ours(each) for each in file.lock.glob("[!.]*"))
    ):
        raise file.fault(f"{file.lock} is not a lock that this command wrote", "Move it away.")
    with store.exclusive(file.lock.absolute()), tempfile.TemporaryDirectory(prefix="vllm-images-") as scratch:
        earlier = repair.salvaged(file, Path(scratch, "earlier"))
        locker = _Locker(wanted, upgrades, upgrade_all, Path(scratch), earlier.lock)
        texts = model_table.lock_texts(earlier, locker.network, upgrade_all)
        if check.MODEL_LOCK in texts:
            texts[check.MODEL_DIGEST] = check.model_digest(texts[check.MODEL_LOCK]) + "\n"
        for name in check.devices(file):
            texts |= _as_it_is(file, name) if device not in (None, name) else {}
        for name in [device] if device else check.devices(file):
            texts |= _device(locker, name)
        upgrading.require_locked(upgrades, locker.locked)
        changed = store.write(file.lock.absolute(), texts)
    for line, names in locker.notes.items():
        ui.say(f"{line} ({', '.join(names)})")
    ui.say(f"Wrote {file.lock}" if changed else f"{file.lock} is up to date")


def _is_ours(folder: Path) -> bool:
    return folder.is_dir() and (folder.name[0].isdigit() or folder.name == model_table.FOLDER)
