"""Time to the first token, and tokens a second."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from side_by_side.results import Figure
from side_by_side.server import Server, serve
from support.serving import DOWNLOAD
from vllm_images import hub, ui
from vllm_images.engine import Engine
from vllm_images.network import host_network, shared_bundle
from vllm_images.serve.plan import mount

CLIENTS = {1: "1 client", 8: "8 clients"}
SAMPLES = 3


@contextmanager
def _volume(engine: Engine, target: str) -> Iterator[str]:
    """Create a volume, and yield the option that mounts it."""
    name = engine.run("volume", "create").stdout.strip()
    try:
        yield mount("volume", name, target)
    finally:
        engine.run("volume", "rm", name, check=False)


@contextmanager
def downloaded_model(engine: Engine, image: str) -> Iterator[str]:
    network = host_network()
    variables = hub.container_variables(network) | {"HF_HOME": "/models"}
    with _volume(engine, "/models") as models:
        options = ["--rm", "--pull=never", "--network=host", "--user=0", models]
        options += [f"--env={name}" for name in variables]
        if network.ca_file:
            options.append(mount("bind", shared_bundle(network.ca_file), hub.CA_IN_CONTAINER, "readonly"))
        Engine(engine.docker, engine.env | variables).run("run", *options, image, "python", "-c", DOWNLOAD)
        yield f"{models},readonly"


def eager(engine: Engine, ours: str, baseline: str, rounds: int) -> list[Figure]:
    figure = Figure("First token, eager, empty cache", "s", target=0.75)
    with downloaded_model(engine, ours) as models:
        for image in (baseline, ours):  # Both then start with their files in the page cache.
            imports = ["--entrypoint=python", image, "-c", "import vllm.entrypoints.cli.serve"]
            engine.run("run", "--rm", "--pull=never", "--network=none", *imports)
        for _ in range(rounds):
            with serve(engine, baseline, [models], ["--enforce-eager"]) as server:
                figure.baseline.append(server.first_token)
            with (
                _volume(engine, "/cache") as cache,
                serve(engine, ours, [models, cache], ["--enforce-eager"]) as server,
            ):
                figure.ours.append(server.first_token)
            ui.say(f"  eager: baseline {figure.baseline[-1]:.0f} s, ours {figure.ours[-1]:.0f} s")
    return [figure]


def speed_figures(suffix: str = "", target: float | None = None) -> dict[int, Figure]:
    return {
        clients: Figure(f"Tokens a second, {words}{suffix}", "", target=target, more_is_better=True)
        for clients, words in CLIENTS.items()
    }


def take_turns(baseline: Server, ours: Server, speeds: dict[int, Figure]) -> None:
    """Alternate between the servers, because a machine's speed drifts by more than the two differ."""
    for clients, figure in speeds.items():
        for _ in range(SAMPLES):
            figure.baseline.append(baseline.tokens_a_second(clients))
            figure.ours.append(ours.tokens_a_second(clients))


def compiled(engine: Engine, ours: str, baseline: str, rounds: int) -> list[Figure]:
    fresh: list[float] = []
    first = Figure("First token, compiled, empty cache", "s", baseline=fresh)
    warm = Figure("First token, compiled, warm cache", "s", baseline=fresh)
    speeds = speed_figures(target=1.0)
    figures = [first, warm, *speeds.values()]
    with downloaded_model(engine, ours) as models, _volume(engine, "/cache") as cache:
        with serve(engine, ours, [models, cache]) as server:
            first.ours.append(server.first_token)
        for number in range(rounds):
            with serve(engine, baseline, [models]) as plain:
                fresh.append(plain.first_token)
                with serve(engine, ours, [models, cache]) as server:
                    warm.ours.append(server.first_token)
                    take_turns(plain, server, speeds)
                if number == rounds - 1:
                    figures += _preloads(plain, ours, [models, cache])
            ui.say(f"  compiled: baseline {fresh[-1]:.0f} s, ours {warm.ours[-1]:.0f} s")
    return figures


def _preloads(baseline: Server, ours: str, options: list[str]) -> Iterator[Figure]:
    """Our image with one of its preloaded libraries at a time. The baseline has neither."""
    engine = baseline.engine
    preloads = engine.run("run", "--rm", "--pull=never", "--network=none", ours, "printenv", "LD_PRELOAD")
    for library in preloads.stdout.strip().split(":"):
        speeds = speed_figures(f", only {os.path.basename(library).partition('.')[0]}")
        with serve(engine, ours, [*options, f"--env=LD_PRELOAD={library}"]) as server:
            take_turns(baseline, server, speeds)
        yield from speeds.values()
