"""A team's loop: add one package to an image file, lock, rebuild, compare the images, and publish."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from side_by_side.images import CPU, scratch_tag
from side_by_side.results import Figure
from support.command import command_line
from support.engines import throwaway_folder
from support.fetched import from_conda_forge
from support.projects import write_image_file
from support.registry import loopback_registry
from support.signing import signer
from vllm_images.engine import Engine

# Small, pure Python, and in no stock lock. Each round adds the next.
PACKAGES = ["humanize", "cowsay", "toolz", "inflection", "boltons"]
# Prints the most memory that the command or any program it starts has used, in KiB.
_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _timed(figure: Figure, *arguments: str | Path, code: int = 0) -> str:
    began = time.monotonic()
    done = subprocess.run(command_line(*arguments), stdout=subprocess.PIPE, text=True)
    figure.ours.append(time.monotonic() - began)
    if done.returncode != code:
        raise subprocess.CalledProcessError(done.returncode, done.args)
    return done.stdout


def publishing(engine: Engine, rounds: int, **keys: Any) -> list[Figure]:
    """The first run fills the registry. Each later one changes one of two packages."""
    took = Figure("publish after one changed package, without the server test", "s", limit=120)
    uploaded = Figure("publish after one changed package, uploaded", "MB", limit=20)
    memory = Figure("publish after one changed package, peak memory", "MB")
    first = [
        Figure(f"First publish, {name}", unit)
        for name, unit in (("time", "s"), ("uploaded", "MB"), ("peak memory", "MB"))
    ]
    with (
        throwaway_folder() as folder,
        loopback_registry(folder) as registry,
        signer(folder, from_conda_forge("cosign=3.0")) as cosign,
    ):
        tag, always = f"{registry.address}/team:bench", keys.pop("packages", [])
        keys["labels"] = {
            "run": folder.name
        }  # An image that an earlier run has tested would not be tested again.
        try:
            for number, package in enumerate(PACKAGES[: rounds + 1]):
                file = write_image_file(folder / "team", packages=[*always, "roman", package], **keys)
                subprocess.run(command_line("lock", "--file", file), check=True)
                command = command_line(
                    "publish", "--file", file, "--tag", tag, "--key", cosign.key, "--no-server-test"
                )
                stored, began = registry.stored_bytes(), time.monotonic()
                peak = subprocess.check_output(
                    [sys.executable, "-c", _PEAK, *command], env=os.environ | cosign.environment
                )
                values = (
                    time.monotonic() - began,
                    (registry.stored_bytes() - stored) / 1e6,
                    int(peak) * 1024 / 1e6,
                )
                for figure, value in zip((took, uploaded, memory) if number else first, values, strict=True):
                    figure.ours.append(value)
        finally:
            registry.remove_names(engine)
    return [took, uploaded, memory, *first]


def measure(engine: Engine, rounds: int) -> list[Figure]:
    locked = Figure("Image file, lock", "s", limit=20)
    rebuilt = Figure("Image file, rebuild after one added package", "s", limit=60)
    pulled = Figure("Image file, new layers after one added package", "MB")
    compared = Figure("diff of two CPU images", "s", limit=15)
    with scratch_tag(engine) as stock, tempfile.TemporaryDirectory() as folder:
        subprocess.run(command_line("build", f"--sources={CPU.sources}", "--tag", stock), check=True)
        for count in range(1, min(rounds, len(PACKAGES)) + 1):
            file = write_image_file(Path(folder), sources=CPU.sources, packages=PACKAGES[:count])
            with scratch_tag(engine) as tag:
                _timed(locked, "lock", "--file", file)
                _timed(rebuilt, "build", "--file", file, "--tag", tag)
                found = json.loads(_timed(compared, "diff", stock, tag, "--json", code=1))
                pulled.ours.append(found["pull_bytes"] / 10**6)
    # `publish` would otherwise compile the kernels for every CPU first.
    return [
        locked,
        rebuilt,
        pulled,
        compared,
        *publishing(engine, rounds, sources=CPU.sources, cpu_isa="native"),
    ]
