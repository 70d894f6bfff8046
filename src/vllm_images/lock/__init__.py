"""`vllm-images lock`: from a vLLM release's sdist to the hashed locks of every image."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_images import paths, ui
from vllm_images.network import host_network
from vllm_tools.spec.devices import VARIANTS, Variant, device_named
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import EXTRAS, lock_groups
from vllm_tools.spec.platform import ARCHES
from vllm_tools.spec.requirements import Pin

from . import inputs, lockfile, store
from . import upgrade as upgrading
from .cpu_torch import cpu_torch
from .index import File, Index
from .model import Pins, Previous, Solution
from .on_top import add_extras
from .solve import Solver
from .tree import Tree


@dataclass(frozen=True)
class Locked:
    files: dict[str, str]
    """The text of each file, by its path in the release's folder."""
    before: Previous
    solution: Solution
    lowered: dict[tuple[str, str], dict[str, str]]
    """For each variant and architecture, why a package is older than in the other release's lock."""
    set_aside: set[str]


def lock_release(
    release: str,
    upgrade: Sequence[str] = (),
    source: Path | None = None,
    *,
    device: str | None = None,
    upgrade_all: bool = False,
) -> None:
    """Write `release`'s locks, keeping every earlier pin that still fits except those named in `upgrade`."""
    release = re.sub(r"^v(?=\d)", "", release)
    variants = list(device_named(device).variants.values()) if device else list(VARIANTS)
    target = paths.writable_locks() / release
    Index(host_network()).sdist(release)  # A name that is no release must not become a path.
    try:
        with store.exclusive(target):
            locked = lock_variants(release, variants, upgrade=upgrade, upgrade_all=upgrade_all, source=source)
            root = paths.locks_holding(release)
            earlier = store.contents(root / release) if root else {}
            untouched = {variant.name for variant in VARIANTS} - {variant for variant, _ in locked.solution}
            files = {name: data.decode() for name, data in earlier.items() if name.split("/")[0] in untouched}
            changed = store.write(target, files | locked.files)
    except OSError as error:
        raise ToolError(
            f"Locking vLLM {release} failed: {error}.",
            "Check free space and permissions there. VLLM_IMAGES_LOCKS names another folder for locks.",
        ) from error
    for line in _moves(locked):
        ui.say(line)
    if locked.set_aside:
        ui.say(f"vLLM's test requirements give way for: {', '.join(sorted(locked.set_aside))}")
    if built := sorted({name for name, pin in _every_pin(locked.solution) if pin.sdist_only}):
        ui.say(f"No wheel on at least one architecture, so built from the sdist there: {', '.join(built)}")
    ui.say(f"Wrote {target}" if changed else f"{target} is up to date")


def _cpu_torch(tree: Tree, release: str, index: Index, previous: Previous, inherited: Previous) -> Pins:
    """Empty if the variant that needs the +cpu wheels has never been locked, and cannot be."""
    earlier = {n: p for pins in (inherited | previous).values() for n, p in pins.items() if "+" in p.version}
    try:
        return cpu_torch(tree, release, index, earlier)
    except ToolError as error:
        if any(variant == "cpu-upstream" for variant, _ in previous) or error.code != "no-cpu-torch":
            raise
        ui.warn(f"cpu-upstream is not locked. {error.cause} {error.fix}")
        return {}


def _record(release: str, index: Index, tree: Tree) -> dict[str, Any]:
    return {
        "format": 1,
        "release": release,
        "sdist": _named(index.sdist(release)),
        "wheels": {arch: _named(wheel) for arch in ARCHES if (wheel := index.wheel(release, arch))},
        "triton_cpu": inputs.triton_cpu(tree),
        "left_out": {
            variant.name: {
                rule.name: rule.reason
                for rule in inputs.left_out(release)
                if any(rule.applies_to(variant.device, arch) for arch in variant.arches)
            }
            for variant in VARIANTS
        },
    }


def _merged(start: Iterable[store.Stored]) -> Previous:
    """The first lock that has a package gives its pin."""
    found: Previous = {}
    for key, pins in (item for each in start for item in each.pins.items() if item[1]):
        found[key] = pins | found.get(key, {})
    return found


def lock_variants(
    release: str,
    variants: Sequence[Variant],
    start: Sequence[store.Stored] | None = None,
    *,
    extras: Iterable[str] = EXTRAS,
    upgrade: Sequence[str] = (),
    upgrade_all: bool = False,
    source: Path | None = None,
) -> Locked:
    """Resolve `variants`, each for its `arches`, and write nothing. `store.write` makes a folder of the files.

    In `start`, a lock of this release keeps every pin that still fits, and one of another release is carried
    over. The default is `store.nearest`. Of the extras that go on top, only those among `extras` are locked.
    """
    upgrades = upgrading.parse(upgrade)
    network = host_network()
    index = Index(network)
    sdist = index.sdist(release)
    start = store.nearest(release) if start is None else start
    previous = _merged(each for each in start if each.release == release)
    others = _merged(each for each in start if each.release != release)
    wanted = {(variant.name, arch) for variant in variants for arch in variant.arches}
    inherited = {key: others[key] for key in others if key in wanted - previous.keys() and not upgrade_all}
    used = [each for each in start if each.release == release or inherited]
    upgraded = frozenset(name for each in used for name in each.upgraded)
    aside = frozenset(name for each in used for name in each.set_aside)
    if previous:
        upgrading.require_locked(upgrades, {name for pins in previous.values() for name in pins})
    with ui.step(f"Reading {sdist.filename}"):
        tree = index.tree(release, source)
        needs_cpu_torch = any(variant.cpu_torch for variant in variants)
        family = _cpu_torch(tree, release, index, previous, inherited) if needs_cpu_torch else {}
    record = _record(release, index, tree)
    solver = Solver(
        network=network,
        tree=tree,
        left_out=inputs.left_out(release),
        cpu_torch=family,
        previous=previous,
        upgrades=upgrades,
        variants=[variant for variant in variants if family or not variant.cpu_torch],
        upgrade_all=upgrade_all,
        set_aside_before=aside | upgraded if inherited else aside,
        inherited=inherited,
        upgraded_before=upgraded,
    )
    solution = solver.solve()
    add_extras(solver, solution, lock_groups(extras))
    upgrading.require_locked(upgrades, {name for name, _ in _every_pin(solution)})
    if names := solver.set_aside | (aside if previous.keys() - solution.keys() else set()):
        record["set_aside"] = sorted(names)
    if fixes := upgraded | upgrades.keys():
        record["upgraded"] = sorted(fixes)
    files = {"release.json": json.dumps(record, indent=2) + "\n"}
    for variant in (variant for variant in variants if (variant.name, variant.arches[0]) in solution):
        for group in solution[variant.name, variant.arches[0]]:
            by_arch = {arch: solution[variant.name, arch][group] for arch in variant.arches}
            files[f"{variant.name}/{group}.txt"] = lockfile.render(release, variant.name, group, by_arch)
    return Locked(files, inherited | previous, solution, solver.lowered(solution), solver.set_aside)


def _every_pin(solution: Solution) -> list[tuple[str, Pin]]:
    return [item for groups in solution.values() for pins in groups.values() for item in pins.items()]


def _named(file: File) -> dict[str, str | None]:
    return {"filename": file.filename, "sha256": file.sha256}


def _moves(locked: Locked) -> list[str]:
    """A line for each pin that was added, removed or moved."""
    variants: dict[str, set[str]] = {}
    for key in locked.before.keys() & locked.solution.keys():
        before, reasons = locked.before[key], locked.lowered.get(key, {})
        after = {name: pin for pins in locked.solution[key].values() for name, pin in pins.items()}
        for name in before.keys() | after.keys():
            old, new = (pins[name].version if name in pins else "none" for pins in (before, after))
            if old != new:
                why = f", because {reasons[name]}" if name in reasons else ""
                variants.setdefault(f"{name}: {old} -> {new}{why}", set()).add(key[0])
    return [f"{line} ({', '.join(sorted(names))})" for line, names in sorted(variants.items())]
