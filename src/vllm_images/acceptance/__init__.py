"""`vllm-images test`: the doctor, and then a real server under the restricted pod's rules."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from vllm_images import gpus, ui
from vllm_images.acceptance import checks
from vllm_images.acceptance.pod import Pod, prepare_pod
from vllm_images.acceptance.results import Case, junit, totals
from vllm_images.doctor import examine
from vllm_images.engine import Engine, labels_of, require_image
from vllm_images.serve.checks import engine_fits
from vllm_images.serve.container import Server
from vllm_tools.image.verify.doctor.report import COULD_NOT_CHECK
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.findings import Finding

# A server can end only once. The second one starts from the first one's caches.
SERVERS: tuple[dict[str, Callable[[Server], str]], ...] = (
    {
        "starts": checks.starts,
        "answers": checks.answers,
        "streams": checks.streams,
        "needs its key": checks.needs_its_key,
        "turns healthy": checks.turns_healthy,
        "stops in time": checks.stops_in_time,
    },
    {"starts again": checks.starts, "fails when its worker is killed": checks.fails_when_a_worker_dies},
)


def _run(name: str, check: Callable[[], str], server: Server) -> Case:
    started = time.monotonic()
    try:
        finding = Finding(name, "ok", check())
    except checks.Failed as failure:
        finding = Finding(name, "fault", str(failure), [server.log()])
    return Case("server", finding, time.monotonic() - started)


def _skipped(reason: str, *groups: dict[str, Callable[[Server], str]]) -> list[Case]:
    return [Case("server", Finding(name, "skipped", reason)) for group in groups for name in group]


def _servers(pod: Pod, timeout: float) -> Iterator[Case]:
    for number, group in enumerate(SERVERS):
        with pod.server() as server:
            for name, check in group.items():
                is_start = check is checks.starts
                run = partial(checks.starts, server, timeout) if is_start else partial(check, server)
                yield (result := _run(name, run, server))
                if is_start and result.outcome == "failed":
                    yield from _skipped("the server did not start", *SERVERS[number:])[1:]
                    return


def _results(engine: Engine, image: str, model: str, timeout: float, server_test: bool) -> Iterator[Case]:
    labels, gpu = labels_of(require_image(engine, image)), bool(gpus.offered_flag(engine))
    report = examine(engine, image, gpu and labels.get("vllm-images.device") != "cpu")
    yield from (Case("doctor", finding) for finding in report.findings)
    if not server_test:
        yield from _skipped("left out by --no-server-test", *SERVERS)
        return
    instead = "or add --no-server-test to run only the doctor."
    if (target := labels.get("vllm-images.target", "vllm-openai")) != "vllm-openai":
        raise ToolError(f"A {target} image starts no server.", f"Test a vllm-openai image, {instead}")
    if report.device != "cpu" and not gpu:
        raise ToolError("The engine has no GPU, so no server was started.", f"Test on a GPU, {instead}")
    engine_fits(engine, report.device)
    with ExitStack() as cleanup:
        yield from _servers(prepare_pod(engine, image, report.device, model, cleanup), timeout)


def accept(
    engine: Engine, image: str, model: str, report: Path | None, timeout: float, server_test: bool
) -> int:
    """Print each result as it comes. Return 0 if the image passed, 1 if it failed, and 2 if that is not known."""
    results = []
    try:
        for result in _results(engine, image, model, timeout, server_test):
            results.append(result)
            print(result.lines(), flush=True)
    except ToolError as error:
        results.append(Case("set-up", Finding("could test", "unknown", error.cause, fix=error.fix)))
        ui.say(error.report())
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_bytes(junit(image, results))
    counts = totals(results)
    print(f"\n{image}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items() if count)}")
    return 1 if counts["failed"] else COULD_NOT_CHECK if counts["error"] else 0
