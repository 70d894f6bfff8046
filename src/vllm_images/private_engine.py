"""A Docker engine of our own, for root on a Debian host that has none."""

import hashlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vllm_images import debian, host_apt, network, paths, ui
from vllm_images.credentials import redact
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import SUITE

LABEL = "vllm-images.private=true"
# A socket's path may have 107 bytes, which a state folder of the user's choice can exceed.
RUNTIME = Path("/run/vllm-images")
OTHER_BRIDGE = Path("/sys/class/net/docker0")
_PACKAGES = ["containerd", "docker-buildx", "docker-cli", "docker-compose", "docker.io"]
# Debian 13's builds of these need a newer C library than Debian 12 has.
_HOST_PACKAGES = ["runc", "tini"]
# Settings for some other engine, which would redirect the client or make it ask for TLS.
FOREIGN_VARIABLES = (
    "BUILDX_BUILDER",
    "DOCKER_CERT_PATH",
    "DOCKER_CONTEXT",
    "DOCKER_TLS",
    "DOCKER_TLS_VERIFY",
)


class PrivateEngine:
    """dockerd and its containerd, with their data in `folder`. All such engines share one set of programs."""

    def __init__(self, folder: Path | None = None, *, containerd_store: bool = False) -> None:
        self.folder = (folder or paths.state_dir() / "engine").resolve()
        self.containerd_store = containerd_store
        self.programs = paths.state_dir() / "programs" / "docker"
        self.runtime = RUNTIME / hashlib.sha256(bytes(self.folder)).hexdigest()[:12]
        self.socket = self.runtime / "docker.sock"
        self.host = f"unix://{self.socket}"
        self.client_folder = self.folder / "client"
        self._configs = {
            "containerd": self.folder / "containerd.toml",
            "dockerd": self.folder / "daemon.json",
        }

    def exists(self) -> bool:
        """Whether it has run before, and so may hold images."""
        return (self.folder / "data").is_dir()

    def running(self) -> bool:
        return bool(self._pid("containerd") and self._pid("dockerd")) and _answers(self.socket)

    def start(self) -> bool:
        """False if it was running already."""
        if self.running():
            return False
        with debian.locked(self.folder):
            if self.running():
                return False
            if OTHER_BRIDGE.exists():
                # dockerd deletes docker0 when it is told to run without a bridge.
                raise ToolError(
                    "Another Docker engine's bridge (docker0) is here, and a private engine would remove it.",
                    "Start that engine (`systemctl start docker`) and put its `docker` command on PATH.",
                )
            self._fetch_programs()
            self._end_daemons()
            # The rest of a killed engine's state stays: by it the new one finds and stops its containers.
            self.runtime.mkdir(parents=True, exist_ok=True)
            for stale in ("containerd.sock", "docker.pid"):
                (self.runtime / stale).unlink(missing_ok=True)
            self._configure()
            try:
                self._spawn("containerd", "--config", (self.runtime / "containerd.sock").exists)
                self._spawn("dockerd", "--config-file", lambda: _answers(self.socket))
            except BaseException:
                self._end_daemons()
                raise
        return True

    def stop(self) -> bool:
        """False if nothing was running. Images, volumes and the build cache stay."""
        if not os.access(self.runtime, os.W_OK):
            return False
        if any(self.runtime.glob("containerd/io.containerd.runtime.v2.task/*/*")):
            self.start()  # Containers outlive a killed engine, and only an engine can stop them.
        with debian.locked(self.folder):
            stopped = self._end_daemons()
            self._remove_runtime()
        return stopped

    def client_variables(self) -> dict[str, str]:
        """Link our plugins and the user's logins into a folder; return the variables that select it."""
        _link(self.client_folder / "bin/docker", self.programs / "usr/bin/docker")
        _link(self.client_folder / "cli-plugins", self.programs / "usr/libexec/docker/cli-plugins")
        theirs = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker").resolve()
        if theirs != self.client_folder and (theirs / "config.json").is_file():
            _link(self.client_folder / "config.json", (theirs / "config.json").resolve())
        return {"DOCKER_HOST": self.host, "DOCKER_CONFIG": str(self.client_folder)}

    def _fetch_programs(self) -> None:
        with debian.locked(self.programs.parent):
            if not self.programs.exists():
                packages = {SUITE: _PACKAGES}
                suite = host_apt.codename() or SUITE
                packages[suite] = packages.get(suite, []) + _HOST_PACKAGES
                with ui.step("Fetching Docker from Debian's packages"):
                    debian.unpack(network.host_network(), packages, self.programs)

    def _configure(self) -> None:
        containerd = {
            "version": 2,
            "root": str(self.folder / "containerd"),
            "state": str(self.runtime / "containerd"),
            # The second would make /opt/containerd on the host.
            "disabled_plugins": ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"],
            "grpc.address": str(self.runtime / "containerd.sock"),
        }
        self._configs["containerd"].write_text(
            "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in containerd.items())
        )
        dockerd = {
            "hosts": [self.host],
            "group": "root",
            "labels": [LABEL],
            "data-root": str(self.folder / "data"),
            "exec-root": str(self.runtime / "docker"),
            "pidfile": str(self.runtime / "docker.pid"),
            "containerd": containerd["grpc.address"],
            "init-path": str(self.programs / "usr/bin/tini-static"),
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq", "userland-proxy"), False),
            "features": {"containerd-snapshotter": self.containerd_store},
            # One rule in place of the default ones, which drop cache mounts early. Both devices need 35 GB.
            "builder": {"gc": {"enabled": True, "policy": [{"all": True, "keepStorage": "80GB"}]}},
        }
        self._configs["dockerd"].write_text(json.dumps(dockerd, indent=2) + "\n")

    def _spawn(self, name: str, config_option: str, ready: Callable[[], bool]) -> None:
        path = f"{self.programs}/usr/sbin:{self.programs}/usr/bin:{debian.SYSTEM_PATH}"
        passed = [*network.PROXY_VARIABLES, "SSL_CERT_FILE", "SSL_CERT_DIR"]
        log = self.folder / f"{name}.log"
        fix = f"See {log}. An engine needs a host or a privileged container; or set DOCKER_HOST to another."
        try:
            with log.open("w") as output:
                process = subprocess.Popen(
                    [name, config_option, self._configs[name]],
                    env={"PATH": path} | {key: os.environ[key] for key in passed if key in os.environ},
                    cwd="/",
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            raise ToolError(
                f"The private engine's {name} cannot be run ({error.strerror}).",
                f"Delete {self.programs} to fetch it again. Its disk must allow programs to run.",
            ) from error
        (self.runtime / f"{name}.pid").write_text(str(process.pid))
        threading.Thread(target=process.wait, daemon=True).start()
        _wait(lambda: process.returncode is not None or ready(), 120)
        if not ready():
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ToolError(f"The private engine's {name} did not start: {redact(last)}", fix)

    def _pid(self, name: str) -> int | None:
        """A recorded number counts only while that process runs with our configuration file."""
        with suppress(OSError, ValueError):
            pid = int((self.runtime / f"{name}.pid").read_text())
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if words[0] == name.encode() and bytes(self._configs[name]) in words:
                return pid
        return None

    def _remove_runtime(self) -> None:
        """dockerd leaves the host's network namespace mounted, and a killed one its data folder too."""
        data = self.folder / "data"
        for source, target in reversed(_mounts()):
            # A disk that the user mounted on the data folder has another source.
            onto_itself = target == data and source.parts[-2:] == data.parts[-2:]
            if onto_itself or {self.runtime, data / "overlay2"} & set(target.parents):
                subprocess.run(["umount", "--lazy", target], capture_output=True)
        shutil.rmtree(self.runtime, ignore_errors=True)

    def _end_daemons(self) -> bool:
        return any([self._end("dockerd"), self._end("containerd")])

    def _end(self, name: str) -> bool:
        found = self._pid(name)
        for how in (signal.SIGTERM, signal.SIGKILL):
            if pid := self._pid(name):
                with suppress(ProcessLookupError):
                    os.kill(pid, how)
                _wait(lambda: not self._pid(name), 60)
        return bool(found)


def _mounts() -> list[tuple[Path, Path]]:
    """Each mount's folder within its own file system, and where it is mounted."""

    def path(field: bytes) -> Path:
        return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), field)))

    lines = (line.split(b" ") for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [(path(fields[3]), path(fields[4])) for fields in lines]


def _answers(path: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(20)
        connection.connect(str(path))
        connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
        return b" 200 " in connection.recv(64)
    return False


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def _link(link: Path, target: Path) -> None:
    if not (link.is_symlink() and link.readlink() == target):
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = link.with_name(f".{link.name}.{os.getpid()}")
        draft.symlink_to(target)
        draft.replace(link)
