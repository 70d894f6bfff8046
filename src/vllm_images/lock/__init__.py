"""`vllm-images lock`: from a vLLM release's sdist to the hashed locks of every image."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from vllm_images import paths, ui
from vllm_images.errors import UserError
from vllm_images.network import host_network

from . import inputs, lockfile, store
from . import upgrade as upgrading
from .cpu_torch import cpu_torch
from .index import File, Index
from .model import ARCHES, GROUPS, ROWS
from .solve import Previous, Solution, Solver
from .tree import Tree


def lock_release(release: str, upgrade: Sequence[str] = (), source: Path | None = None) -> None:
    """Write `release`'s locks, keeping every earlier pin that still fits except those named in `upgrade`."""
    release = re.sub(r"^v(?=\d)", "", release)
    try:
        _lock(release, upgrading.parse(upgrade), Tree.from_folder(source) if source else Tree({}))
    except OSError as error:
        raise UserError(
            f"Locking vLLM {release} failed: {error}.",
            "Check free space and permissions there. VLLM_IMAGES_LOCKS names another folder for locks.",
        ) from error


def _lock(release: str, upgrades: dict[str, str], overlay: Tree) -> None:
    network = host_network()
    index = Index(network)
    sdist = index.sdist(release)
    target = paths.writable_locks() / release
    with store.exclusive(target):
        previous = store.previous(release)
        if previous:
            upgrading.require_locked(upgrades, {name for pins in previous.values() for name in pins})
        with ui.step(f"Reading {sdist.filename}"):
            tree = Tree(Tree.from_sdist(index.download(sdist)).files | overlay.files)
            family = cpu_torch(tree, release, index, previous.get(("cpu-upstream", "x86_64"), {}))
        left_out = inputs.left_out(release)
        record = {
            "format": 1,
            "release": release,
            "sdist": _named(sdist),
            "wheels": {arch: _named(wheel) for arch in ARCHES if (wheel := index.wheel(release, arch))},
            "triton_cpu": inputs.triton_cpu(tree),
            "left_out": {
                row.name: {
                    rule.name: rule.reason
                    for rule in left_out
                    if any(rule.applies_to(row.device, arch) for arch in row.arches)
                }
                for row in ROWS
            },
        }
        solution = Solver(network, tree, left_out, family, previous, upgrades).solve()
        locked = [item for groups in solution.values() for pins in groups.values() for item in pins.items()]
        upgrading.require_locked(upgrades, {name for name, _ in locked})
        files = {"release.json": json.dumps(record, indent=2) + "\n"}
        for row in ROWS:
            for group in GROUPS:
                by_arch = {arch: solution[row.name, arch][group] for arch in row.arches}
                files[f"{row.name}/{group}.txt"] = lockfile.render(release, row.name, group, by_arch)
        changed = store.write(target, files)
    for line in _moves(previous, solution):
        ui.say(line)
    if built := sorted({name for name, pin in locked if pin.sdist_only}):
        ui.say(f"No wheel on at least one architecture, so built from the sdist there: {', '.join(built)}")
    ui.say(f"Wrote {target}" if changed else f"{target} is up to date")


def _named(file: File) -> dict[str, str | None]:
    return {"filename": file.filename, "sha256": file.sha256}


def _moves(previous: Previous, solution: Solution) -> list[str]:
    """A line for each pin that was added, removed or moved."""
    rows: dict[tuple[str, str, str], set[str]] = {}
    for (row, arch), before in previous.items():
        after = {name: pin for pins in solution[row, arch].values() for name, pin in pins.items()}
        for name in before.keys() | after.keys():
            old, new = (pins[name].version if name in pins else "none" for pins in (before, after))
            if old != new:
                rows.setdefault((name, old, new), set()).add(row)
    return [f"{n}: {old} -> {new} ({', '.join(sorted(r))})" for (n, old, new), r in sorted(rows.items())]
