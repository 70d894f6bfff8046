"""A server's container, for `serve`, `warm` and `test`: its log, whether it is what answers, and why it ended."""

import json
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address
from typing import Any

import httpx

from vllm_images.engine import Engine
from vllm_tools.common.tasks import Request

# How long `test` waits for a server, unless --timeout says otherwise.
START_SECONDS = 1800
_ERROR = re.compile(r"(\w+Error: |\berror: |Value error, |Error response from daemon: ).*")
# What vLLM's outer processes and the launcher say after an inner one has given the reason.
_ECHO = re.compile(r"initialization failed|root cause|EngineDeadError|vLLM ended with", re.IGNORECASE)
_NOT_LISTENING = 3
# Runs in the container, where /proc lists only its own processes but all of the host's sockets.
_OWNS_PORT = f"""
import contextlib, glob, os, sys
rows = [line.split() for table in glob.glob("/proc/net/tcp*") for line in open(table)]
listening = ["socket:[%s]" % row[9] for row in rows if row[3] == "0A" and row[1].endswith(":%04X" % int(sys.argv[1]))]
for descriptor in glob.glob("/proc/[0-9]*/fd/*"):
    with contextlib.suppress(OSError):
        if os.readlink(descriptor) in listening:
            sys.exit(0)
sys.exit({_NOT_LISTENING})
"""


def error_in(line: str) -> str | None:
    """The reason for a failure, if this line of a server's log gives one."""
    return found.group().strip() if (found := _ERROR.search(line)) and not _ECHO.search(line) else None


def send(client: httpx.Client, request: Request) -> tuple[int, str]:
    method, headers, content = request.encoded()
    reply = client.request(method, request.route, headers=headers, content=content)
    return reply.status_code, reply.text


def earlier_server(engine: Engine, address: IPv4Address | IPv6Address, port: int) -> str | None:
    """On the host's network, a server that is still loading its model has not opened its port yet."""
    prefix = f"vllm-images-serve-{port}-"
    listed = engine.run(
        "ps", "--no-trunc", f"--filter=name={prefix}", "--format={{.Names}} {{.Command}}", check=False
    )
    for name, host in re.findall(rf"^({prefix}\w+) .*?--host (\S+) --port", listed.stdout, re.MULTILINE):
        if address.is_unspecified or host in (str(address), "0.0.0.0", "::"):
            return str(name)
    return None


@dataclass(frozen=True)
class Server:
    engine: Engine
    name: str
    url: str
    model: str
    headers: dict[str, str] = field(default_factory=dict)
    timeout: float = START_SECONDS
    """The seconds allowed for its start, and for each answer."""

    def start_attached(self) -> subprocess.Popen[str]:
        """In its own session the terminal's Ctrl-C misses it, so the log goes on while the server stops."""
        return subprocess.Popen(
            self.engine.command("start", "--attach", self.name),
            env=self.engine.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def http(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, headers=self.headers, trust_env=False, timeout=self.timeout)

    def python(self, code: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self.engine.run("exec", self.name, "python3", "-I", "-S", "-c", code, *arguments, check=False)

    def details(self) -> dict[str, Any]:
        return dict(json.loads(self.engine.run("container", "inspect", self.name).stdout)[0])

    def log(self) -> str:
        logged = self.engine.run("logs", self.name, check=False)
        return logged.stdout + logged.stderr

    def owns_port(self, port: int, host_network: bool) -> bool:
        """Whether an answer on the port can be its own. The engine starts none whose published port is taken."""
        if host_network and (status := self.python(_OWNS_PORT, str(port)).returncode) in (0, _NOT_LISTENING):
            return status == 0
        running = self.engine.run(
            "container", "inspect", "--format={{.State.Running}}", self.name, check=False
        )
        return running.stdout.strip() == "true"

    def events(self, kind: str) -> list[str]:
        filters = [f"--filter=container={self.name}", f"--filter=event={kind}"]
        # A relative time would be rounded down to the second, and so miss the last events.
        period = ["--since=10m", f"--until={time.time():.6f}"]
        listed = self.engine.run("events", *period, *filters, "--format={{json .}}", check=False)
        return listed.stdout.splitlines()

    def was_asked_to_stop(self) -> bool:
        """Whether someone else sent it a stop signal, as `docker stop` does. Podman does not say."""
        for event in self.events("kill"):
            with suppress(ValueError, LookupError):
                if int(json.loads(event)["Actor"]["Attributes"]["signal"]) in (signal.SIGINT, signal.SIGTERM):
                    return True
        return False
