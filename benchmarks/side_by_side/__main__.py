"""Build a plain baseline, measure it beside our images, and write a table and a chart."""

import argparse
import signal
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from side_by_side import chart, compiling, layers, pulling, ready, results, serving, team
from side_by_side.images import CPU, build_baseline, scratch_tag
from vllm_images import ui
from vllm_images.build import build
from vllm_images.engine import connect
from vllm_tools.spec.errors import ToolError

SIDE_BY_SIDE = {
    "eager": serving.eager,
    "compiled": serving.compiled,
    "pull": pulling.measure,
    "sizes": layers.sizes,
    "rebuilds": layers.rebuilds,
}
WARMED = {"ready": ready.measure, "ready-pull": ready.from_nothing}
PARTS = ["compile", *WARMED, *SIDE_BY_SIDE, "team", "cuda"]


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench BENCH=", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all of them")
    parser.add_argument("--rounds", type=int, default=3, help="how often each side is measured")
    parser.add_argument("--from-source", action="store_true", help="also compile vLLM's own way: an hour")
    parser.add_argument(
        "--wheelhouse", type=Path, help="with triton-cpu in it, the default release is measured"
    )
    parser.add_argument("--output", type=Path, default=Path("dist/bench"), help="other parts' results stay")
    options = parser.parse_args(words)
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return options


def run(options: argparse.Namespace) -> None:
    engine = connect()
    options.output.mkdir(parents=True, exist_ok=True)
    request = replace(CPU, wheelhouse=options.wheelhouse)
    with ExitStack() as stack:

        @cache
        def both() -> tuple[str, str]:
            ours, baseline = (stack.enter_context(scratch_tag(engine)) for _ in range(2))
            build(replace(request, tags=[ours]))
            ui.say("Building the baseline")
            build_baseline(engine, ours, baseline, request)
            return ours, baseline

        @cache
        def with_model() -> ready.Images:
            return stack.enter_context(ready.images(engine, request, both()[1]))

        for part in options.only:
            ui.say(f"Measuring: {part}")
            if part == "compile":
                figures = compiling.measure(engine, options.from_source)
            elif part == "team":
                figures = team.measure(engine, options.rounds)
            elif part == "cuda":
                figures = layers.cuda(engine, options.rounds)
            elif part in WARMED:
                figures = WARMED[part](engine, with_model(), options.rounds)
            else:
                figures = SIDE_BY_SIDE[part](engine, *both(), options.rounds)
            print(results.table(figures), flush=True)
            everything = results.keep(options.output / "results.json", part, figures)
            (options.output / "table.md").write_text(results.table(everything))
            (options.output / "chart.svg").write_text(chart.draw(everything))
            if phases := [figure for figure in everything if figure.name in ready.PHASES]:
                (options.output / "phases.svg").write_text(chart.stack(phases))
    ui.say(f"The samples, the table and the chart are in {options.output}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it cleans up
    try:
        run(parse(sys.argv[1:]))
    except ToolError as error:
        sys.exit(f"error: {error}")
