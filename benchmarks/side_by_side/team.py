"""A team's loop: add one package to an image file, lock, rebuild, and compare the images."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from side_by_side.images import CPU, scratch_tag
from side_by_side.results import Figure
from support.command import command_line
from support.projects import write_image_file
from vllm_images.engine import Engine

# Small, pure Python, and in no stock lock. Each round adds the next.
PACKAGES = ["humanize", "cowsay", "toolz", "inflection", "boltons"]


def _timed(figure: Figure, *arguments: str | Path, code: int = 0) -> str:
    began = time.monotonic()
    done = subprocess.run(command_line(*arguments), stdout=subprocess.PIPE, text=True)
    figure.ours.append(time.monotonic() - began)
    if done.returncode != code:
        raise subprocess.CalledProcessError(done.returncode, done.args)
    return done.stdout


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
    return [locked, rebuilt, pulled, compared]
