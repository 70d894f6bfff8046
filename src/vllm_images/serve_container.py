"""What the engine knows about a server's container: whether it is the one that answers, and why it ended."""

import json
import re
import signal
import time
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

from vllm_images.engine import Engine

# How long `test` waits for a server, unless --timeout says otherwise.
START_SECONDS = 1800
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


def owns_port(engine: Engine, name: str, port: int, host_network: bool) -> bool:
    """Whether an answer on the port can be this container's. The engine starts none whose published port is taken."""
    if host_network:
        asked = engine.run("exec", name, "python3", "-I", "-S", "-c", _OWNS_PORT, str(port), check=False)
        if asked.returncode in (0, _NOT_LISTENING):
            return asked.returncode == 0
    running = engine.run("container", "inspect", "--format={{.State.Running}}", name, check=False)
    return running.stdout.strip() == "true"


def _events(engine: Engine, name: str, kind: str) -> list[str]:
    filters = [f"--filter=container={name}", f"--filter=event={kind}"]
    # A relative time would be rounded down to the second, and so miss the last events.
    period = ["--since=10m", f"--until={time.time():.6f}"]
    listed = engine.run("events", *period, *filters, "--format={{json .}}", check=False)
    return listed.stdout.splitlines()


def was_asked_to_stop(engine: Engine, name: str) -> bool:
    """Whether someone else sent it a stop signal, as `docker stop` does. Podman does not say."""
    for event in _events(engine, name, "kill"):
        with suppress(ValueError, LookupError):
            if int(json.loads(event)["Actor"]["Attributes"]["signal"]) in (signal.SIGINT, signal.SIGTERM):
                return True
    return False


def ran_out_of_memory(engine: Engine, name: str) -> bool:
    """Whether the kernel killed one of its processes for lack of memory."""
    return bool(_events(engine, name, "oom"))
