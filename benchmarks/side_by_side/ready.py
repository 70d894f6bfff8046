"""A warmed image against the baseline. Both hold the model, and each start has a new container and no volume."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise

from side_by_side import pulling
from side_by_side.images import build_reference, scratch_tag
from side_by_side.results import Figure
from side_by_side.server import Server, serve
from side_by_side.serving import speed_figures, take_turns
from support.serving import MODEL, SMALL
from vllm_images import ui
from vllm_images.build import build
from vllm_images.build.request import Request
from vllm_images.engine import Engine
from vllm_images.model import Model
from vllm_images.warm import warm
from vllm_tools.common.model import FOLDER

# Each phase ends with the first line of the log that has this text, and the last one with the first token.
PHASES = {
    "Imports": "non-default args",
    "API server and engine core": "Initializing a V1 LLM engine",
    "Worker and weights": "Warming up model",
    "Compiling or loading, and warm-up": "Warming up done",
    "Routes and first request": "",
}
_ARGUMENTS = {"baseline": [FOLDER, *SMALL], "ours": []}
_PSS = "cat /proc/[0-9]*/smaps_rollup 2>/dev/null | grep ^Pss: | tr -cd '0-9\\n'"


@dataclass(frozen=True)
class Images:
    ours: str
    baseline: str

    def sides(self) -> dict[str, str]:
        return {"baseline": self.baseline, "ours": self.ours}


@contextmanager
def images(engine: Engine, request: Request, baseline: str) -> Iterator[Images]:
    with scratch_tag(engine) as cold, scratch_tag(engine) as warmed, scratch_tag(engine) as plain:
        build(replace(request, tags=[cold], model=Model(MODEL, SMALL)))
        warm(engine, cold, warmed)
        contexts = {"ours": f"docker-image://{cold}", "plain": f"docker-image://{baseline}"}
        build_reference(engine, "baseline-with-model", plain, contexts)
        yield Images(warmed, plain)


def _phases(server: Server) -> list[float]:
    log = server.engine.run("logs", "--timestamps", server.name)
    lines = sorted((log.stdout + log.stderr).splitlines())
    stamps = (next(line for line in lines if text in line).split()[0] for text in PHASES.values() if text)
    ends = [datetime.fromisoformat(stamp).timestamp() - server.began for stamp in stamps]
    return [end - start for start, end in pairwise([0, *ends, server.first_token])]


def _memory(server: Server) -> float:
    """The proportional set size counts a page that several processes share once."""
    server.engine.run("unpause", server.name)
    sizes = server.engine.run("exec", server.name, "sh", "-c", _PSS).stdout.split()
    server.engine.run("pause", server.name)
    return sum(map(int, sizes)) * 1024 / 1e9


def _one_import(engine: Engine, image: str) -> float:
    began = time.monotonic()
    imports = ["--entrypoint=python", image, "-c", "import os, vllm.entrypoints.cli.serve; os._exit(0)"]
    engine.run("run", "--rm", "--pull=never", "--network=none", *imports)
    return time.monotonic() - began


def measure(engine: Engine, both: Images, rounds: int) -> list[Figure]:
    compiled = Figure("Warmed image, first token", "s", target=0.2)
    eager = Figure("Warmed image, first token with --enforce-eager", "s", target=0.25)
    floor = Figure("One import of vllm serve", "s")
    memory = Figure("Warmed image, memory", "GB", target=1.0)
    speeds = speed_figures(", warmed image", target=1.0)
    phases = [Figure(name, "s") for name in PHASES]
    for image in both.sides().values():  # Both then start with their files in the page cache.
        _one_import(engine, image)
    for _ in range(rounds):
        floor.ours.append(_one_import(engine, both.ours))
        for side, image in both.sides().items():
            with serve(engine, image, [], ["--enforce-eager"], _ARGUMENTS[side]) as server:
                eager.add(side, server.first_token)
        with (
            serve(engine, both.baseline, [], model=_ARGUMENTS["baseline"]) as plain,
            serve(engine, both.ours, [], model=_ARGUMENTS["ours"]) as warmed,
        ):
            take_turns(plain, warmed, speeds)
            for side, server in (("baseline", plain), ("ours", warmed)):
                compiled.add(side, server.first_token)
                memory.add(side, _memory(server))
                for figure, seconds in zip(phases, _phases(server), strict=True):
                    figure.add(side, seconds)
        ui.say(f"  ready: baseline {compiled.baseline[-1]:.0f} s, ours {compiled.ours[-1]:.1f} s")
    return [compiled, eager, floor, *speeds.values(), memory, *phases]


def from_nothing(engine: Engine, both: Images, rounds: int) -> list[Figure]:
    figure = Figure("Empty engine, pull and first token", "s", target=0.35)
    with pulling.published(engine, both.ours, both.baseline) as (_, names):
        for _round in range(rounds):
            for side, name in names.items():
                with (
                    pulling.pulled(name) as (empty, seconds),
                    serve(empty, name, [], model=_ARGUMENTS[side]) as server,
                ):
                    figure.add(side, seconds + server.first_token)
                    ui.say(
                        f"  {side}: pulled in {seconds:.0f} s, first token {server.first_token:.0f} s later"
                    )
    return [figure]
