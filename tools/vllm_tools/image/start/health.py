"""The `vllm-health` command: finds the running server and asks it, wherever and however it listens."""

import http.client
import json
import os
import socket
import ssl
from pathlib import Path

from vllm_tools.image.start import arguments, commands
from vllm_tools.image.start.arguments import Options

_TIMEOUT = 4
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def server_arguments(command: list[str]) -> list[str] | None:
    """The server's own arguments, if this is the command line of a Python process that serves."""
    # In an image for another architecture, the emulator's name comes first.
    if not any(os.path.basename(word).startswith("python") for word in command[:2]):
        return None
    # Any word may be the program, so that a server under a profiler or a debugger is found too.
    for index, word in enumerate(command[1:], start=1):
        if (words := commands.server_arguments(word, command[index + 1 :])) is not None:
            return words
    return None


def find_server(proc: Path = Path("/proc")) -> Options | None:
    """The options of the first server among this container's processes."""
    ours = os.readlink(proc / "self/ns/mnt")  # With --pid=host, /proc shows other containers too.
    unrecorded = None
    for pid in sorted(int(name) for name in os.listdir(proc) if name.isdigit()):
        process = proc / str(pid)
        try:
            words = server_arguments(_strings(process / "cmdline"))
            if words is None or os.readlink(process / "ns/mnt") != ours:
                continue
            # The launcher's record comes first: a --config file may have changed since the server read it.
            for variable in _strings(process / "environ"):
                name, _, value = variable.partition("=")
                if name == commands.LAUNCHED:
                    return Options(json.loads(value))
            unrecorded = unrecorded or (words, str(process / "cwd"))
        except OSError:
            continue  # It has ended, or is not ours to read.
    return arguments.parse(*unrecorded) if unrecorded else None


def _strings(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).removesuffix("\0").split("\0")


def probe(options: Options) -> tuple[bool, str]:
    """Whether the server is healthy, and a line that says why."""
    if "headless" in options:
        return True, "a headless server is running; it has no port to ask"
    host = _LOOPBACK.get(options.get("host", ""), options.get("host", ""))
    port = int(options.number("port", 8000))
    place = options.get("uds") or f"{host} port {port}"
    try:
        with _connect(options.get("uds"), host, port) as connection:
            # vLLM listens only once the model is loaded. We have no client certificate and speak no gRPC.
            if "grpc" in options or options.number("ssl-cert-reqs", 0) == ssl.CERT_REQUIRED:
                return True, f"{place} accepts connections"
            status = _get_health(connection, tls=bool(options.get("ssl-certfile")))
    except (OSError, http.client.HTTPException) as error:
        return False, f"{place} does not answer: {error}"
    return status == 200, f"/health on {place} returned {status}"


def _connect(uds: str | None, host: str, port: int) -> socket.socket:
    if not uds:
        return socket.create_connection((host, port), _TIMEOUT)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_TIMEOUT)
    if error := connection.connect_ex(uds):
        connection.close()
        raise OSError(error, os.strerror(error))
    return connection


def _get_health(connection: socket.socket, tls: bool) -> int:
    if tls:
        # The certificate names the public host, not loopback, and the request holds no secret.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = context.wrap_socket(connection)
    client = http.client.HTTPConnection("localhost")
    client.sock = connection
    with connection:
        client.request("GET", "/health")
        with client.getresponse() as response:
            return response.status


def main() -> int:
    options = find_server()
    healthy, reason = (False, "no vLLM server is running") if options is None else probe(options)
    print(reason)
    return 0 if healthy else 1
