"""What a user does on the host: follow a line of the manual, and ask a server a question."""

import json
import shlex
from dataclasses import dataclass

import httpx

from support import manual
from support.containers import wait_for
from support.user_host import CA, HOME

QUESTION = "What is the capital of France?"


@dataclass(frozen=True)
class Inputs:
    """One device's tiny lock, as the command takes it and as the Dockerfile does."""

    variables: dict
    options: list
    plain_options: list


def site_options(host):
    """What docs/network.md tells a user of a plain build to add for the site's mirrors."""
    index = host.environment.get("PIP_INDEX_URL")
    secrets = [f"--secret=id=ca,src={CA}", f"--secret=id=netrc,src={HOME}/.netrc"]
    return secrets + ([f"--build-arg=PYPI_INDEX={index}"] if index else [])


def documented_line(pattern, *options):
    """The manual's first such line, with more options after its subcommand."""
    program, subcommand, *rest = shlex.split(manual.recipes(pattern)[0])
    return [program, subcommand, *options, *rest]


def ask(host, port, model):
    """The answer of the server on the host's loopback, once it is healthy."""

    def healthy():
        try:
            return host.request("GET", f"http://127.0.0.1:{port}/health").is_success
        except httpx.TransportError:
            return False

    wait_for(healthy, 120, f"a server on port {port}")
    question = {"model": model, "messages": [{"role": "user", "content": QUESTION}]}
    reply = host.request("POST", f"http://127.0.0.1:{port}/v1/chat/completions", json=question)
    return _text(reply.raise_for_status().json())


def paste_the_suggestion(host, job, env=None):
    """The answer that a user gets from the `curl` line which `serve` printed."""
    job.wait_to_say("\ncurl ")
    (line,) = (line for line in job.said.splitlines() if line.startswith("curl "))
    return _text(json.loads(host.output("sh", "-c", line, env=env)))


def _text(reply):
    return reply["choices"][0]["message"]["content"]


@dataclass(frozen=True)
class Served:
    """What came of one run of `serve`."""

    said: str
    answer: str
    container: dict
    status: int
    containers_left: list
    refused_names: list


def serve_once(host, *command, engine="docker", env=None, timeout=120):
    """Start the command, try its suggestion, and press Ctrl-C."""
    listing = [engine, "ps", "--all", "--quiet", "--filter=name=vllm-images-serve"]
    earlier = len(host.refused_names())
    with host.started(*command, env=env) as job:
        job.wait_to_say("Ready on ", timeout)
        answer = paste_the_suggestion(host, job, env)
        (container,) = json.loads(host.output(engine, "inspect", *host.output(*listing).split()))
        status = job.interrupt()
        left = host.output(*listing).split()
        return Served(job.said, answer, container, status, left, host.refused_names()[earlier:])
