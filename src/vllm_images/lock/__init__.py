"""`vllm-images lock`: from a vLLM release's sdist to the hashed locks of every image."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_images import paths, ui
from vllm_images.network import host_network
from vllm_tools.spec.devices import VARIANTS, Variant, device_named
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import ARCHES

from . import inputs, lockfile, store
from . import upgrade as upgrading
from .cpu_torch import cpu_torch
from .index import File, Index
from .model import Pins
from .on_top import add_extras
from .solve import Previous, Solution, Solver
from .tree import Tree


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
    try:
        overlay = Tree.from_folder(source) if source else Tree({})
        _lock(release, upgrading.parse(upgrade), overlay, variants, upgrade_all)
    except OSError as error:
        raise ToolError(
            f"Locking vLLM {release} failed: {error}.",
            "Check free space and permissions there. VLLM_IMAGES_LOCKS names another folder for locks.",
        ) from error


def _cpu_torch(tree: Tree, release: str, index: Index, previous: Previous, variants: list[Variant]) -> Pins:
    """Empty if no variant needs the +cpu wheels, or if the one that does has never been locked and cannot be."""
    earlier = previous.get(("cpu-upstream", "x86_64"), {})
    try:
        return (
            cpu_torch(tree, release, index, earlier) if any(variant.cpu_torch for variant in variants) else {}
        )
    except ToolError as error:
        if earlier or error.code != "no-cpu-torch":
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


def _lock(
    release: str, upgrades: dict[str, str], overlay: Tree, variants: list[Variant], upgrade_all: bool
) -> None:
    network = host_network()
    index = Index(network)
    sdist = index.sdist(release)
    target = paths.writable_locks() / release
    with store.exclusive(target):
        previous, root = store.previous(release), paths.locks_holding(release)
        if previous:
            upgrading.require_locked(upgrades, {name for pins in previous.values() for name in pins})
        with ui.step(f"Reading {sdist.filename}"):
            tree = Tree(Tree.from_sdist(index.download(sdist)).files | overlay.files)
            family = _cpu_torch(tree, release, index, previous, variants)
        record = _record(release, index, tree)
        aside = store.set_aside(release)
        variants = [variant for variant in variants if family or not variant.cpu_torch]
        solver = Solver(
            network, tree, inputs.left_out(release), family, previous, upgrades, variants, upgrade_all, aside
        )
        solution = solver.solve()
        add_extras(solver, solution)
        locked = [item for groups in solution.values() for pins in groups.values() for item in pins.items()]
        upgrading.require_locked(upgrades, {name for name, _ in locked})
        untouched = {variant for variant, _ in previous.keys() - solution.keys()}
        if names := solver.set_aside | (aside if untouched else set()):
            record["set_aside"] = sorted(names)
        earlier = store.contents(root / release) if root else {}
        files = {name: data.decode() for name, data in earlier.items() if name.split("/")[0] in untouched}
        files["release.json"] = json.dumps(record, indent=2) + "\n"
        for variant in (variant for variant in variants if (variant.name, variant.arches[0]) in solution):
            for group in solution[variant.name, variant.arches[0]]:
                by_arch = {arch: solution[variant.name, arch][group] for arch in variant.arches}
                files[f"{variant.name}/{group}.txt"] = lockfile.render(release, variant.name, group, by_arch)
        changed = store.write(target, files)
    for line in _moves(previous, solution):
        ui.say(line)
    if solver.set_aside:
        ui.say(f"vLLM's test requirements give way for: {', '.join(sorted(solver.set_aside))}")
    if built := sorted({name for name, pin in locked if pin.sdist_only}):
        ui.say(f"No wheel on at least one architecture, so built from the sdist there: {', '.join(built)}")
    ui.say(f"Wrote {target}" if changed else f"{target} is up to date")


def _named(file: File) -> dict[str, str | None]:
    return {"filename": file.filename, "sha256": file.sha256}


def _moves(previous: Previous, solution: Solution) -> list[str]:
    """A line for each pin that was added, removed or moved."""
    variants: dict[tuple[str, str, str], set[str]] = {}
    for variant, arch in previous.keys() & solution.keys():
        before = previous[variant, arch]
        after = {name: pin for pins in solution[variant, arch].values() for name, pin in pins.items()}
        for name in before.keys() | after.keys():
            old, new = (pins[name].version if name in pins else "none" for pins in (before, after))
            if old != new:
                variants.setdefault((name, old, new), set()).add(variant)
    return [f"{n}: {old} -> {new} ({', '.join(sorted(r))})" for (n, old, new), r in sorted(variants.items())]
