"""`vllm-images test`: the doctor, and then a real server under the restricted pod's rules."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vllm_images import gpus, serve, ui
from vllm_images.acceptance import checks
from vllm_images.acceptance.pod import Pod, prepare_pod
from vllm_images.acceptance.results import Case, Failed, Skipped, junit, totals
from vllm_images.doctor import examine
from vllm_images.engine import Engine, labels_of, require_image
from vllm_images.model import of_image
from vllm_images.serve.checks import engine_fits
from vllm_images.serve.container import Server, error_in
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


def _run(name: str, check: Callable[[Server], str], server: Server) -> Case:
    started = time.monotonic()
    try:
        finding = Finding(name, "ok", check(server))
    except Skipped as reason:
        finding = Finding(name, "skipped", str(reason))
    except Failed as failure:
        finding = Finding(name, "fault", str(failure), fix=failure.fix)
    return Case("server", finding, time.monotonic() - started)


def _with_log(case: Case, log: str) -> Case:
    """A terminal gets only the log's end, and vLLM gives the reason long before that."""
    errors = list(filter(None, map(error_in, log.splitlines())))
    details = [log.rstrip(), *(f"The last error in the log was: {error}" for error in errors[-1:])]
    return case._replace(finding=case.finding._replace(details=details))


def _skipped(reason: str, *groups: dict[str, Callable[[Server], str]]) -> list[Case]:
    return [Case("server", Finding(name, "skipped", reason)) for group in groups for name in group]


def _servers(pod: Pod, timeout: float) -> Iterator[Case]:
    for number, group in enumerate(SERVERS):
        with pod.server() as server:
            is_log_shown = False
            for done, (name, check) in enumerate(group.items(), 1):
                case = _run(name, check, replace(server, timeout=timeout))
                if case.outcome != "failed":
                    yield case
                    continue
                yield case if is_log_shown else _with_log(case, server.log())
                is_log_shown = True
                if check is checks.starts or (done < len(group) and not checks.is_up(server)):
                    yield from _skipped("the server is down", *SERVERS[number:])[done:]
                    return


def _results(
    engine: Engine, image: str, model: str | None, timeout: float, server_test: bool
) -> Iterator[Case]:
    labels, gpu = labels_of(require_image(engine, image)), bool(gpus.offered_flag(engine))
    report = examine(engine, image, gpu and labels.get("vllm-images.device") != "cpu", timeout)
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
    model = model or serve.default_model(of_image(engine, image))
    with ExitStack() as cleanup:
        yield from _servers(prepare_pod(engine, image, report.device, model, cleanup), timeout)


def accept(
    engine: Engine, image: str, model: str | None, report: Path | None, timeout: float, server_test: bool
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
