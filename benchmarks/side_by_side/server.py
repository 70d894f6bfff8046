"""One vLLM server, timed from `docker run` to its first token."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from uuid import uuid4

import httpx

from support.containers import free_port
from support.serving import MODEL, SMALL
from vllm_images.engine import Engine
from vllm_tools.spec.errors import ToolError

VARIABLES = ["HF_HUB_OFFLINE=1", "VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1"]
TOKENS = 64
START_SECONDS = 1200
# A keep-alive connection would time out in a paused server, just as the next sample uses it.
CLOSE = {"Connection": "close"}


@dataclass
class Server:
    engine: Engine
    name: str
    http: httpx.Client
    began: float
    first_token: float = 0.0

    def generate(self, tokens: int) -> int:
        # A new prompt each time, so that the prefix cache serves none of it.
        request = {"prompt": f"{uuid4().int % 10**6:06}: once upon a time", "max_tokens": tokens}
        reply = self.http.post("/v1/completions", json=request | {"ignore_eos": True, "temperature": 0})
        return int(reply.raise_for_status().json()["usage"]["completion_tokens"])

    def tokens_a_second(self, clients: int) -> float:
        self.engine.run("unpause", self.name)
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(self.generate, [8] * clients))
            began = time.monotonic()
            speed = sum(pool.map(self.generate, [TOKENS] * clients)) / (time.monotonic() - began)
        self.engine.run("pause", self.name)
        return speed


@contextmanager
def serve(
    engine: Engine,
    image: str,
    options: Sequence[str],
    flags: Sequence[str] = (),
    model: Sequence[str] | None = None,
) -> Iterator[Server]:
    """The server is paused between samples, so that it takes no CPU time from the other one.

    `options` are Docker's, and must mount the model's cache at /models, unless `model` has other arguments.
    """
    name, port = f"vllm-images-bench-{uuid4().hex[:12]}", free_port()
    docker = ["--detach", f"--name={name}", "--pull=never", "--network=host", "--shm-size=1g", *options]
    docker += [f"--env={variable}" for variable in VARIABLES]
    if model is None:
        docker.append("--env=HF_HOME=/models")
        model = [MODEL, *SMALL]
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=CLOSE, timeout=600, trust_env=False
        ) as http:
            server, began = Server(engine, name, http, time.time()), time.monotonic()
            engine.run("run", *docker, image, *model, "--host=127.0.0.1", f"--port={port}", *flags)
            _first_token(server, began + START_SECONDS)
            server.first_token = time.monotonic() - began
            engine.run("pause", name)
            yield server
    finally:
        engine.run("rm", "--force", "--volumes", name, check=False)


def _first_token(server: Server, deadline: float) -> None:
    engine, name, attempt = server.engine, server.name, 0
    while time.monotonic() < deadline:
        try:
            server.generate(1)
            return
        except httpx.ConnectError:
            time.sleep(0.1)
        attempt += 1
        if attempt % 50 == 0 and not engine.run("ps", "--quiet", f"--filter=name={name}").stdout:
            break
    said = engine.run("logs", "--tail=30", name)
    raise ToolError(f"The server gave no token:\n{said.stdout}{said.stderr}", "Fix the error above.")
