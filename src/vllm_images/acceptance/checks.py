"""What a server must do. Each check returns what it saw, or raises Failed."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import httpx

from vllm_images.serve import DEFAULT_MODEL
from vllm_images.serve.container import START_SECONDS, Server

HEALTH_SECONDS = 90
STOP_SECONDS = 10
END_SECONDS = 300
QUESTION = "What is the capital of France?"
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


class Failed(AssertionError):
    """The image did not pass a check."""


def _wait(happened: Callable[[], bool], seconds: float, what: str) -> str:
    started = time.monotonic()
    while not happened():
        if time.monotonic() - started > seconds:
            raise Failed(f"it did not {what} within {seconds:g} s")
        time.sleep(0.5)
    return f"after {time.monotonic() - started:.0f} s"


def _state(server: Server) -> dict[str, Any]:
    return dict(server.details()["State"])


@contextmanager
def _asking(server: Server, **request: Any) -> Iterator[httpx.Response]:
    """As a chat if the model has a template for that, and otherwise as a text to continue."""
    chat = {"model": server.model, "messages": [{"role": "user", "content": QUESTION}]}
    try:
        with server.http() as http:
            path, body = "/v1/chat/completions", chat
            if http.post("/tokenize", json=chat).status_code == httpx.codes.BAD_REQUEST:
                path, body = "/v1/completions", {"model": server.model, "prompt": "The capital of France is"}
            with http.stream(
                "POST", path, json={**body, "temperature": 0, "max_tokens": 16, **request}
            ) as reply:
                if not reply.is_success:
                    raise Failed(
                        f"{path} returned {reply.status_code}: {reply.read().decode(errors='replace')}"
                    )
                yield reply
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise Failed(f"no valid answer came: {error!r}") from error


def _text(reply: dict[str, Any]) -> str:
    choice = reply["choices"][0]
    return str(
        (choice.get("message") or choice.get("delta") or {}).get("content") or choice.get("text") or ""
    )


def _judged(server: Server, text: str) -> str:
    """Only the default model's answer is known."""
    if not text.strip() or (server.model == DEFAULT_MODEL and "Paris" not in text):
        raise Failed(f"asked {QUESTION!r}, it said {text!r}")
    return repr(text)


def starts(server: Server, seconds: float = START_SECONDS) -> str:
    def is_ready() -> bool:
        if not (state := _state(server))["Running"]:
            raise Failed(f"it ended with status {state['ExitCode']} before it was ready")
        with suppress(httpx.TransportError), server.http() as http:
            return http.get("/health", timeout=5).is_success
        time.sleep(1)
        return False

    return _wait(is_ready, seconds, "become ready")


def answers(server: Server) -> str:
    with _asking(server) as reply:
        return _judged(server, _text(json.loads(reply.read())))


def streams(server: Server) -> str:
    with _asking(server, stream=True) as reply:
        events = [line.removeprefix("data: ") for line in reply.iter_lines() if line]
        pieces = [piece for event in events[:-1] if (piece := _text(json.loads(event)))]
    if len(pieces) < 2 or events[-1] != "[DONE]":
        raise Failed(f"the stream had {len(pieces)} pieces of text, and ended with {events[-1:]}")
    return f"{_judged(server, ''.join(pieces))} in {len(pieces)} pieces"


def needs_its_key(server: Server) -> str:
    """vLLM's own check covers the first route, and not the second."""
    routes = ("/v1/models", "/invocations")
    try:
        with replace(server, headers={}).http() as http:
            statuses = {route: http.get(route).status_code for route in routes}
    except httpx.HTTPError as error:
        raise Failed(f"no answer came: {error!r}") from error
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
    """In the middle of a stream. The default is the time that `docker stop` allows."""
    with _asking(server, stream=True, max_tokens=128, ignore_eos=True) as reply:
        events = reply.iter_lines()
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
