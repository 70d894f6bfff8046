"""Turns a server's command into the one that starts it fast, if FAST_START asks for that."""

import math
import sys
from collections.abc import Mapping

from vllm_tools.image.start import commands
from vllm_tools.image.start.arguments import Options
from vllm_tools.image.start.fast import FIRST_GPU, PROGRAM, VARIABLE, note
from vllm_tools.image.start.system import VENV, switched_on
from vllm_tools.spec import facts


def processes(options: Options, device: str, environ: Mapping[str, str]) -> tuple[int, int]:
    """How many engine cores the server will spawn, and how many workers each of those. Zero if it is not certain."""
    elsewhere = any(name.startswith("data-parallel-") and name != "data-parallel-size" for name in options)
    forks = device != "cpu" and environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn") != "spawn"
    if elsewhere or forks or "numa-bind" in options or options.number("nnodes", 1) > 1:
        return 0, 0
    workers = math.prod(int(options.number(f"{kind}-parallel-size", 1)) for kind in ("tensor", "pipeline"))
    # A single worker runs inside the engine core, unless it needs its own OpenMP settings.
    is_bound = device == "cpu" and environ.get("VLLM_ENABLE_V1_MULTIPROCESSING", "1") == "1"
    default = "mp" if is_bound or workers > 1 else "uni"
    spawned = options.get("distributed-executor-backend", default) == "mp"
    return int(options.number("data-parallel-size", 1)), workers if spawned else 0


def device_name(options: Options, device: str, environ: Mapping[str, str]) -> str:
    """FIRST_GPU if it is certain that the one engine core will use that GPU itself."""
    is_chosen = "device-ids" in options or options.get("distributed-executor-backend", "uni") != "uni"
    is_single = device == "cuda" and processes(options, device, environ) == (1, 0)
    return FIRST_GPU if is_single and not is_chosen else device


def command(normal: list[str], options: Options, environ: Mapping[str, str]) -> list[str]:
    if not switched_on(environ.get(VARIABLE, "")) or not (image := facts.read_facts()):
        return normal
    is_script = normal[0] == f"{VENV}/bin/vllm"
    letters, program, words = commands.split_python(["python", *normal] if is_script else normal)
    if {"W", "X"} & set(letters):
        note("it does not apply to Python with -W or -X, so vLLM starts normally.")
        return normal
    python = [sys.executable, *(f"-{letter}" for letter in letters if letter != "m")]
    counts = map(str, processes(options, image.device, environ))
    device = device_name(options, image.device, environ)
    return [*python, PROGRAM, device, *counts, *(["-m"] if "m" in letters else []), program, *words]
