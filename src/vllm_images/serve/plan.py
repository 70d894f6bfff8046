"""What a server's container is given: memory, port, model, mounts and variables."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

from vllm_images import gpus, hub, ui
from vllm_images.engine import Engine, container_name, fields, is_rootless, look_into, variables_of
from vllm_images.model import Model
from vllm_images.network import Network, shared_bundle
from vllm_images.serve.container import Server
from vllm_tools.common import tasks
from vllm_tools.image.start import api_key, arguments
from vllm_tools.image.start import fast as fast_start
from vllm_tools.image.start.findings import MIB
from vllm_tools.image.start.key_middleware import OPEN_VARIABLE
from vllm_tools.image.start.system import System

_LOOPBACK = IPv4Address("127.0.0.1")
# On the host's network, vLLM's processes would otherwise talk to each other on a public address.
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# This command's own settings, places on the host, and download addresses for builds, which may hold credentials.
_NOT_FOR_THE_SERVER = re.compile(
    r"VLLM_(IMAGES|PRECOMPILED)_.*|.*_(ROOT|DIR|PATH|ASSETS_CACHE)|.*_(INDEX|MIRROR)(_URL)?"
)


def volume() -> str:
    return os.environ.get("VLLM_IMAGES_VOLUME") or "vllm-images-cache"


def read_options(vllm_args: Sequence[str]) -> arguments.Options:
    """A --config file is in the container, so it is not read here."""
    return arguments.parse(["--config=" if word == "--config" else word for word in vllm_args])


@dataclass(frozen=True)
class Plan:
    engine: Engine
    network: Network
    image: str
    model: str
    vllm_args: Sequence[str]
    device: str
    address: IPv4Address | IPv6Address = _LOOPBACK
    port: int = 8000
    offline: bool = False
    anonymous: bool = False
    """Leaves out the Hub token."""
    host_network: bool = False
    held: Model | None = None
    """The image's own model, if that is the one to serve."""
    made_key: str = field(default="", repr=False)

    @property
    def on_host_network(self) -> bool:
        return self.host_network or self.engine.private

    @property
    def options(self) -> arguments.Options:
        return read_options([*(self.held.args if self.held else ()), *self.vllm_args])

    @property
    def key(self) -> str | None:
        return self.made_key or api_key.given(self.options, os.environ)

    @property
    def url(self) -> str:
        loopback = "[::1]" if self.address.version == 6 else "127.0.0.1"
        return f"http://{loopback if self.address.is_unspecified else self._host}:{self.port}"

    def curl(self, task: tasks.Request | None) -> str:
        """A line to paste into a shell. It names the API key's variable, and never holds the key."""
        words = ["curl", *(["--noproxy", "*"] if self.network.proxy_variables else [])]
        words.append(self.url + (task.route if task else "/v1/models"))
        model = {"model": self.options.get("served-model-name") or self.model}
        if task == tasks.TRANSCRIPTION:
            for name, value in (model | tasks.TRANSCRIPTION.body).items():
                words += (
                    ["-F", f'file=@"{value}"'] if name == "file" else ["--form-string", f"{name}={value}"]
                )
        elif task:
            body = model | task.body | ({"max_tokens": 100} if task in tasks.GENERATING else {})
            words += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
        return shlex.join(words) + (' -H "Authorization: Bearer $VLLM_API_KEY"' if self.key else "")

    def image_variables(self) -> dict[str, str]:
        return variables_of((self.engine.inspect_image(self.image) or {}).get("Config", {}))

    def variables(self) -> dict[str, str]:
        found = dict(ON_LOOPBACK) if self.on_host_network else {}
        if self.device == "cpu":
            found[fast_start.VARIABLE] = self.image_variables().get(fast_start.VARIABLE, "1")
        for name, value in os.environ.items():
            if name in (fast_start.VARIABLE, OPEN_VARIABLE) or (
                name.startswith("VLLM_") and not _NOT_FOR_THE_SERVER.fullmatch(name)
            ):
                found[name] = value
        found |= hub.container_variables(self.network)
        if self.made_key:
            found[api_key.VARIABLE] = self.made_key
        if self.anonymous:
            found = {name: value for name, value in found.items() if name != "HF_TOKEN"}
        return found | ({"HF_HUB_OFFLINE": "1"} if self.offline else {})

    @contextmanager
    def created(self, purpose: str, arguments: Sequence[str]) -> Iterator[Server]:
        """A container that has not started yet. `arguments` may name any of `variables()`, and hold no value."""
        with container_name(self.engine, purpose) as name:
            creator = replace(self.engine, env=self.engine.env | self.variables())
            creator.run("create", f"--name={name}", "--pull=never", *arguments)
            yield Server(self.engine, name, self.url, self.model)

    def create_arguments(self) -> list[str]:
        """Those of `serve`."""
        docker, model = self.container()
        network, listen = self.listening()
        return [
            "--rm",
            *docker,
            network,
            "--",
            self.image,
            *model,
            *listen,
            *self.kv_cache(),
            *self.dtype(),
            *self.vllm_args,
        ]

    def download_network(self) -> list[str]:
        """Docker's option for a container that opens no port, and may have to reach the Hub."""
        return ["--network=host"] if self.on_host_network or hub.needs_loopback(self.network) else []

    def listening(self) -> tuple[str, list[str]]:
        """Docker's option and vLLM's arguments that put the server on this address and port."""
        if self.on_host_network:
            return "--network=host", ["--host", str(self.address), "--port", str(self.port)]
        moved = {"host", "port"} & set(self.options) or "PORT" in self.image_variables()
        listen = ["--host", "0.0.0.0", "--port", "8000"] if moved else []
        return f"--publish={self._host}:{self.port}:8000", listen

    def container(self) -> tuple[list[str], list[str]]:
        """Docker's options apart from the network, and vLLM's arguments that name the model."""
        # A limit only: shared memory is taken as it is used.
        shared = max(1024 * self._workers, self.engine.info["MemTotal"] // 4 // MIB)
        docker = [f"--shm-size={shared}m"]
        docker += [f"--env={name}" for name in sorted(self.variables())]
        docker.append(mount("volume", volume(), "/cache"))
        if self.network.ca_file:
            docker.append(self._ca_mount(shared_bundle(self.network.ca_file)))
        if self.device == "cuda":
            docker.append(gpus.flag(self.engine))
        model = [self.model]
        if not self.held and os.path.exists(self.model):
            path = Path(self.model).resolve()
            model = [f"/model/{Path(os.path.abspath(self.model)).name}"]
            docker += local_model(self.engine, path, model[0])
            if "served-model-name" not in self.options:
                model += ["--served-model-name", self.model]
        return docker, model

    @property
    def _host(self) -> str:
        return f"[{self.address}]" if self.address.version == 6 else str(self.address)

    @property
    def _workers(self) -> int:
        workers = 1
        for kind in ("tensor", "pipeline", "data"):
            workers *= max(1, int(self.options.number(f"{kind}-parallel-size", 1)))
        return workers

    def _ca_mount(self, bundle: Path) -> str:
        if "name=selinux" in (self.engine.info.get("SecurityOptions") or []):
            # The file is our own copy, so it may be relabelled. Only --volume can ask for that.
            return f"--volume={bundle}:{hub.CA_IN_CONTAINER}:ro,z"
        return mount("bind", bundle, hub.CA_IN_CONTAINER, "readonly")

    def dtype(self) -> list[str]:
        """vLLM's Arm wheels use bfloat16 instructions without asking whether the CPU has them. An M1 does not."""
        arch = (self.engine.inspect_image(self.image) or {}).get("Architecture")
        if (self.device, arch) != ("cpu", "arm64") or {"dtype", "config"} & set(self.options):
            return []
        if look_into(self.engine, self.image, "grep", "-qw", "bf16", "/proc/cpuinfo").returncode != 1:
            return []
        ui.say("This CPU has no bfloat16 instructions, so the model runs with --dtype float32.")
        return ["--dtype", "float32"]

    def kv_cache(self) -> list[str]:
        """Left alone, vLLM takes 92% of a CPU machine's memory, and stops if that much is not free."""
        sized = {"kv-cache-memory-bytes", "gpu-memory-utilization", "config"} & set(self.options)
        if self.device != "cpu" or sized or os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            return []
        total = self.engine.info["MemTotal"]
        # An engine in a virtual machine tells its memory, but not how much of it is free.
        free = System().memory()[1] if self.engine.info.get("KernelVersion") == os.uname().release else 0
        size = min(free or total // 2, total) // 4 // self._workers // MIB
        return ["--kv-cache-memory-bytes", f"{max(256, size - size % 256)}M"]


def _linkless(path: Path, target: str) -> Iterator[tuple[Path, str]]:
    """A snapshot in the Hub's cache links to files outside itself, from its subfolders too."""
    if path.is_symlink() or not (path.is_dir() and any(entry.is_symlink() for entry in path.rglob("*"))):
        yield path.resolve(), target
        return
    for entry in sorted(path.iterdir()):
        if entry.exists():
            yield from _linkless(entry, f"{target}/{entry.name}")


def local_model(engine: Engine, path: Path, target: str) -> list[str]:
    """Docker's options that show the model at `path` as `target`."""
    entries = sorted(path.iterdir()) if path.is_dir() else []
    docker = [mount("bind", source, inside, "readonly") for source, inside in _linkless(path, target)]
    # Weights are often saved for their owner alone. The image runs under any user.
    for status in (entry.stat() for entry in (path, *entries) if entry.exists()):
        if not status.st_mode & 0o004:
            return [*docker, f"--user={0 if is_rootless(engine) else status.st_uid}:0"]
    return docker


def mount(kind: str, source: str | Path, target: str, *flags: str) -> str:
    return "--mount=" + fields(f"type={kind}", f"source={source}", f"target={target}", *flags)
