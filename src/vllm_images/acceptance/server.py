"""Servers under the rules of the restricted pod in deploy/kubernetes, with no way to the Hub."""

import json
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from vllm_images import gpus, hub, serve_checks, ui
from vllm_images import model as models
from vllm_images.engine import Engine
from vllm_images.network import host_network, shared_bundle
from vllm_images.serve_plan import Plan, local_model, mount, volume
from vllm_tools.errors import ToolError

# As OpenShift assigns it: an ID that the image does not know, in group 0.
USER = "54321:0"
RESTRICTIONS = (
    *("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    *("--tmpfs=/tmp:exec,mode=1777", "--shm-size=1g"),
)
_MODELS = "/models"
# Prints the snapshot's folder. Weights in other formats are left out where there are safetensors.
_DOWNLOAD = """
import glob, sys
from huggingface_hub import snapshot_download
others = ["*.bin", "*.pt", "*.pth"]
skipped = ["*.onnx*", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*/*"]
folder = snapshot_download(sys.argv[1], ignore_patterns=skipped + others)
if not glob.glob(folder + "/*.safetensors"):
    snapshot_download(sys.argv[1], ignore_patterns=skipped)
print(folder)
"""


class Failed(AssertionError):
    """The image did not pass a check."""


@dataclass(frozen=True)
class Server:
    engine: Engine
    name: str
    url: str
    model: str
    headers: dict[str, str] = field(default_factory=dict)

    def http(self) -> httpx.Client:
        return httpx.Client(base_url=self.url, headers=self.headers, trust_env=False, timeout=300)

    def details(self) -> dict[str, Any]:
        return dict(json.loads(self.engine.run("container", "inspect", self.name).stdout)[0])

    def log(self) -> str:
        logged = self.engine.run("logs", "--tail=200", self.name, check=False)
        return logged.stdout + logged.stderr


def _name() -> str:
    return f"vllm-images-test-{uuid.uuid4().hex[:12]}"


@dataclass(frozen=True)
class Pod:
    engine: Engine
    image: str
    model: str
    options: list[str]
    arguments: list[str]

    @contextmanager
    def server(self) -> Iterator[Server]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        name, key = _name(), uuid.uuid4().hex
        variables = [
            "HF_HUB_OFFLINE=1",
            "VLLM_NO_USAGE_STATS=1",
            "VLLM_HOST_IP=127.0.0.1",
            "GLOO_SOCKET_IFNAME=lo",
        ]
        network, listen = [f"--publish=127.0.0.1:{port}:8000"], []
        if self.engine.private:
            network, listen = ["--network=host"], ["--host=127.0.0.1", f"--port={port}"]
        try:
            self.engine.run(
                *("run", "--detach", "--pull=never", f"--name={name}", f"--user={USER}", *RESTRICTIONS),
                *(*self.options, *network, *(f"--env={each}" for each in variables), "--", self.image),
                *(*self.arguments, *listen, f"--api-key={key}", "--served-model-name", self.model),
            )
            yield Server(
                self.engine, name, f"http://127.0.0.1:{port}", self.model, {"Authorization": f"Bearer {key}"}
            )
        finally:
            self.engine.run("rm", "--force", "--volumes", name, check=False)


def _download(engine: Engine, image: str, model: str) -> str:
    """Into the volume that `serve` uses, so that it happens once. Returns the folder as the server will see it."""
    network, name = host_network(), _name()
    problem = serve_checks.model_source(engine, network, model, image)
    variables = hub.container_variables(network, os.environ) | {"HF_HUB_OFFLINE": "1" if problem else "0"}
    variables["HF_HUB_CACHE"] = "/cache/huggingface/hub"
    options = [mount("volume", volume(), "/cache"), *(f"--env={each}" for each in variables)]
    if network.ca_file:
        options.append(mount("bind", shared_bundle(network.ca_file), hub.CA_IN_CONTAINER, "readonly"))
    if engine.private or hub.needs_loopback(network, os.environ):
        options.append("--network=host")
    try:
        with ui.step(f"Downloading {model}"):
            done = Engine(engine.docker, engine.env | variables).run(
                *(
                    "run",
                    "--pull=never",
                    f"--name={name}",
                    "--no-healthcheck",
                    *options,
                    "--entrypoint=python3",
                ),
                *("--", image, "-c", _DOWNLOAD, model),
                check=False,
            )
    finally:
        engine.run("rm", "--force", "--volumes", name, check=False)
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2]
        raise ToolError(
            f"{model} could not be downloaded: {said}", "Give --model the path of a model folder."
        )
    return _MODELS + done.stdout.splitlines()[-1].removeprefix("/cache")


def prepare_pod(engine: Engine, image: str, device: str, model: str, cleanup: ExitStack) -> Pod:
    """Its servers share an empty cache volume, which `cleanup` removes."""
    held = models.if_meant(models.of_image(engine, image), model)
    if held:
        folder, options = model, []
    elif os.path.exists(model):
        serve_checks.model_source(engine, host_network(), model)
        folder = f"{_MODELS}/{Path(model).resolve().name}"
        options = local_model(engine, Path(model).resolve(), folder)
    else:
        folder, options = _download(engine, image, model), [mount("volume", volume(), _MODELS, "readonly")]
    cleanup.callback(engine.run, "volume", "rm", "--force", cache := _name(), check=False)
    options.append(mount("volume", cache, "/cache"))
    if held:  # It is tested with its recorded arguments, and sized as `serve` would size it.
        sizes = Plan(engine, host_network(), image, model, (), device, held=held).kv_cache()
    else:  # `auto` fits the model's length to the cache, whichever model it is.
        sizes = ["--max-model-len=auto", *(["--kv-cache-memory-bytes=512M"] if device == "cpu" else [])]
    if device != "cpu":
        options.append(gpus.flag(engine))
    return Pod(engine, image, model, options, [folder, *sizes])
