"""What a server must do. Each check returns what it saw, or raises Failed."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from vllm_images.acceptance.judges import JUDGES, said
from vllm_images.acceptance.results import Failed, Refused, Skipped
from vllm_images.serve import DEFAULT_MODEL
from vllm_images.serve.container import Server, send
from vllm_tools.common import tasks
from vllm_tools.common.tasks import Request
from vllm_tools.spec.errors import ToolError

HEALTH_SECONDS = 90
STOP_SECONDS = 10
END_SECONDS = 300
_TOKENS = 32
_MORE_TIME = "If the machine is slow, allow more time with --timeout SECONDS."
# Prints the name of the process that it has killed. Without workers, the engine core runs the model.
_KILL_A_WORKER = """
import contextlib, glob, os
names = {}
for path in glob.glob("/proc/[0-9]*/comm"):
    with contextlib.suppress(OSError):
        names[open(path).read().strip()] = int(path.split("/")[2])
name = max(name for name in names if name.startswith(("VLLM::Worker", "VLLM::EngineCor")))
print(name, flush=True)
os.kill(names[name], 9)
"""


def _wait(happened: Callable[[], bool], seconds: float, what: str, fix: str = "") -> str:
    started = time.monotonic()
    while not happened():
        if time.monotonic() - started > seconds:
            raise Failed(f"it did not {what} within {seconds:g} s", fix)
        time.sleep(0.5)
    return f"after {time.monotonic() - started:.0f} s"


def _state(server: Server) -> dict[str, Any]:
    return dict(server.details()["State"])


@contextmanager
def _client(server: Server) -> Iterator[httpx.Client]:
    try:
        with server.http() as http:
            yield http
    except httpx.TimeoutException as error:
        raise Failed(f"no answer came within {server.timeout:g} s", _MORE_TIME) from error
    except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Failed(f"no valid answer came: {error!r}") from error


def _tasks(http: httpx.Client) -> list[Request]:
    if not (found := tasks.find(partial(send, http))):
        raise ToolError(
            "The server offers no task that can be judged, such as chat, embedding or transcription.",
            "Add --no-server-test to run only the doctor.",
        )
    return found


@contextmanager
def _asking(http: httpx.Client, server: Server, request: Request) -> Iterator[httpx.Response]:
    if request.kind == tasks.TRANSCRIPTION.kind:
        request = request.but(max_completion_tokens=_TOKENS)
    elif request.kind in (task.kind for task in tasks.GENERATING):
        request = request.but(max_tokens=request.body.get("max_tokens", _TOKENS))
    method, headers, content = request.but(model=server.model).encoded()
    with http.stream(method, request.route, headers=headers, content=content) as reply:
        if not reply.is_success:
            if tasks.UNDECODED in (text := reply.read().decode(errors="replace")):
                raise Refused(tasks.NO_DECODER.cause, f"To fix that, {tasks.NO_DECODER.fix}.")
            failure = Refused if reply.is_client_error else Failed
            raise failure(f"{request.route} returned {reply.status_code}: {text}")
        yield reply


def is_up(server: Server) -> bool:
    with suppress(httpx.TransportError), server.http() as http:
        return http.get("/health", timeout=5).is_success
    return False


def starts(server: Server) -> str:
    def is_ready() -> bool:
        if not (state := _state(server))["Running"]:
            raise Failed(f"it ended with status {state['ExitCode']} before it was ready")
        if not (ready := is_up(server)):
            time.sleep(1)
        return ready

    return _wait(is_ready, server.timeout, "become ready", _MORE_TIME)


def _judged(http: httpx.Client, server: Server, task: Request) -> str:
    def ask(request: Request) -> Any:
        with _asking(http, server, request) as reply:
            return json.loads(reply.read())

    return JUDGES[task.kind](ask, task)


def answers(server: Server) -> str:
    """The model in each of its tasks, and each LoRA adapter in the main one."""
    with _client(server) as http:
        main, *others = _tasks(http)
        seen = [f"{main.kind}: {_judged(http, server, main)}"]
        if server.model == DEFAULT_MODEL and "Paris" not in seen[0]:  # Only this model's answer is known.
            raise Failed(f"the answer to {tasks.QUESTION!r} is wrong: {seen[0]}")
        for task in others:
            try:
                seen.append(f"{task.kind}: {_judged(http, server, task)}")
            except Refused as refusal:  # A chat model that can also hear is often served for text alone.
                seen.append(f"no {task.kind}: {refusal}. {refusal.fix}".strip())
        for adapter in (each["id"] for each in http.get("/v1/models").json()["data"] if each.get("parent")):
            try:
                seen.append(f"adapter {adapter}: {_judged(http, replace(server, model=adapter), main)}")
            except Failed as failure:
                raise Failed(f"adapter {adapter}: {failure}", failure.fix) from failure
    return "; ".join(seen)


def streams(server: Server) -> str:
    with _client(server) as http:
        if (task := _tasks(http)[0]) not in (*tasks.GENERATING, tasks.TRANSCRIPTION):
            raise Skipped(f"{task.kind} has no stream")
        with _asking(http, server, task.but(stream=True)) as reply:
            events = [line.removeprefix("data: ") for line in reply.iter_lines() if line.startswith("data: ")]
        chunks = [json.loads(event) for event in events if event != "[DONE]"]
        if errors := [chunk["error"] for chunk in chunks if "error" in chunk]:
            raise Failed(f"the stream broke off with {errors[0]}")
        pieces = [piece for chunk in chunks for choice in chunk["choices"] for piece in said(choice) if piece]
    if not pieces or events[-1] != "[DONE]":
        raise Failed(f"the stream had {len(pieces)} pieces of text, and ended with {events[-1:]}")
    return f"{''.join(pieces)!r} in {len(pieces)} pieces"


def needs_its_key(server: Server) -> str:
    """vLLM's own check covers the first route, and not the second."""
    routes = ("/v1/models", "/invocations")
    with _client(replace(server, headers={})) as http:
        statuses = {route: http.get(route).status_code for route in routes}
    for route, status in statuses.items():
        if status != httpx.codes.UNAUTHORIZED:
            raise Failed(f"a request with no key reached {route}, which returned {status}")
    return f"{' and '.join(routes)} refuse a request without it"


def turns_healthy(server: Server) -> str:
    if (server.details()["Config"].get("Healthcheck") or {}).get("Test", ["NONE"]) == ["NONE"]:
        raise Failed("the image has no health check")
    return _wait(
        lambda: (_state(server).get("Health") or {}).get("Status") == "healthy",
        HEALTH_SECONDS,
        "turn healthy",
    )


def stops_in_time(server: Server, seconds: int = STOP_SECONDS) -> str:
    """In the middle of a stream, if the model generates text. The default is the time that `docker stop` allows."""
    with _client(server) as http, ExitStack() as streaming:
        if (task := _tasks(http)[0]) in tasks.GENERATING:
            endless = task.but(stream=True, max_tokens=128, ignore_eos=True)
            events = streaming.enter_context(_asking(http, server, endless)).iter_lines()
            next(events, None)
        started = time.monotonic()
        server.engine.run("stop", "-t", str(seconds), server.name)
    # 143: vLLM sometimes keeps waiting for the aborted stream, and the launcher ends it.
    if (status := _state(server)["ExitCode"]) not in (0, 143):
        raise Failed(
            f"it had to be killed after {seconds} s" if status == 137 else f"it ended with status {status}"
        )
    return f"after {time.monotonic() - started:.1f} s, with status {status}"


def fails_when_a_worker_dies(server: Server) -> str:
    """With status 0, `restart: on-failure` would leave the server down."""
    killed = server.python(_KILL_A_WORKER)
    if not killed.stdout:
        raise Failed("no process is named VLLM::Worker or VLLM::EngineCore")
    when = _wait(lambda: not _state(server)["Running"], END_SECONDS, "end")
    if not (status := _state(server)["ExitCode"]):
        raise Failed(f"it ended with status 0 when {killed.stdout.strip()} was killed")
    return f"with status {status}, {when}"
