"""Sizes, and what a rebuild or the next release adds to them."""

import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from side_by_side.images import CPU, scratch_tag
from side_by_side.results import Figure
from support.command import command_line
from support.layers import layers
from vllm_images import paths
from vllm_images.build import build
from vllm_images.engine import Engine

GB, MB = 10**9, 10**6


def new_bytes(engine: Engine, old: str, new: str) -> int:
    """An engine stores a layer again when any layer below it differs."""
    before, after = layers(engine, old), layers(engine, new)
    pairs = enumerate(zip(before, after, strict=False))
    shared = next((n for n, (a, b) in pairs if a.digest != b.digest), len(before))
    return sum(layer.size for layer in after[shared:])


def _sizes(engine: Engine, image: str) -> list[float]:
    return [layer.size / GB for layer in layers(engine, image)]


def sizes(engine: Engine, ours: str, baseline: str, rounds: int) -> list[Figure]:
    own, plain = _sizes(engine, ours), _sizes(engine, baseline)
    return [
        Figure("CPU image on disk", "GB", limit=5.5, ours=[sum(own)], baseline=[sum(plain)]),
        Figure("CPU image, largest layer", "GB", limit=2.5, ours=[max(own)], baseline=[max(plain)]),
    ]


def _timed_build(device: str, *options: str) -> float:
    command = command_line("build", f"--device={device}", f"--sources={CPU.sources}", *options)
    began = time.monotonic()
    subprocess.run([*command, *(["--gpu=none"] if device == "cuda" else [])], check=True)
    return time.monotonic() - began


def _rebuilds(engine: Engine, device: str, image: str, rounds: int) -> list[Figure]:
    name = f"{device.upper()} image"
    same = Figure(f"{name}, rebuild with nothing changed", "s", limit=5)
    patched = Figure(f"{name}, rebuild after a Python patch", "s", limit=60)
    added = Figure(f"{name}, new layers after a Python patch", "MB", limit=200)
    for _ in range(rounds):
        same.ours.append(_timed_build(device, "--tag", image))
        with scratch_tag(engine) as tag, tempfile.TemporaryDirectory() as folder:
            patch = Path(folder, "new.patch")
            patch.write_text(f"--- /dev/null\n+++ b/vllm/stamp.py\n@@ -0,0 +1 @@\n+STAMP = '{uuid4()}'\n")
            patched.ours.append(_timed_build(device, "--tag", tag, "--patch", str(patch)))
            added.ours.append(new_bytes(engine, image, tag) / MB)
    return [same, patched, added]


def rebuilds(engine: Engine, ours: str, baseline: str, rounds: int) -> list[Figure]:
    return _rebuilds(engine, "cpu", ours, rounds)


def cuda(engine: Engine, rounds: int = 1) -> list[Figure]:
    releases = paths.locked_releases()
    with scratch_tag(engine) as old, scratch_tag(engine) as new:
        for tag, release in ((old, releases[-2]), (new, releases[-1])):
            build(replace(CPU, device="cuda", gpu=["none"], release=release, tags=[tag]))
        own = _sizes(engine, new)
        move = f"CUDA image, new layers from {releases[-2]} to {releases[-1]}"
        return [
            Figure("CUDA image on disk", "GB", limit=9.6, ours=[sum(own)]),
            Figure("CUDA image, largest layer", "GB", limit=2.5, ours=[max(own)]),
            Figure(move, "GB", ours=[new_bytes(engine, old, new) / GB]),
            *_rebuilds(engine, "cuda", new, rounds),
        ]
