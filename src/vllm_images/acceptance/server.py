"""Servers under the rules of the restricted pod in deploy/kubernetes, with no way to the Hub."""

import json
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx

from vllm_images import gpus, hub, serve, ui
from vllm_images.engine import Engine, container_name
from vllm_images.network import host_network
from vllm_images.serve_plan import ON_LOOPBACK, Plan, local_model, mount, volume
from vllm_tools.spec.errors import ToolError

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


@dataclass(frozen=True)
class Pod:
    plan: Plan
    options: list[str]
    arguments: list[str]

    @contextmanager
    def server(self) -> Iterator[Server]:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            plan = replace(self.plan, port=probe.getsockname()[1])
        key = uuid.uuid4().hex
        network, listen = plan.listening()
        variables = ON_LOOPBACK | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
        with container_name(plan.engine, "test") as name:
            plan.engine.run(
                *("run", "--detach", "--pull=never", f"--name={name}", f"--user={USER}", *RESTRICTIONS),
                *(*self.options, network, *(f"--env={each}={value}" for each, value in variables.items())),
                *("--", plan.image, *self.arguments, *listen),
                *(f"--api-key={key}", "--served-model-name", plan.model),
            )
            yield Server(plan.engine, name, plan.url, plan.model, {"Authorization": f"Bearer {key}"})


def _download(plan: Plan) -> str:
    """Into the volume that `serve` uses, so that it happens once. Returns the folder as the server will see it."""
    engine = replace(plan.engine, env=plan.engine.env | plan.variables())
    options = [*plan.container()[0], "--no-healthcheck", "--entrypoint=python3"]
    options += ["--env=HF_HUB_CACHE=/cache/huggingface/hub", f"--env=HF_HUB_OFFLINE={int(plan.offline)}"]
    if plan.on_host_network or hub.needs_loopback(plan.network, os.environ):
        options.append("--network=host")
    with ui.step(f"Downloading {plan.model}"), container_name(engine, "test") as name:
        command = ("--", plan.image, "-c", _DOWNLOAD, plan.model)
        done = engine.run("run", f"--name={name}", *options, *command, check=False)
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2]
        raise ToolError(
            f"{plan.model} could not be downloaded: {said}", "Give --model the path of a model folder."
        )
    return _MODELS + done.stdout.splitlines()[-1].removeprefix("/cache")


def prepare_pod(engine: Engine, image: str, device: str, model: str, cleanup: ExitStack) -> Pod:
    """Its servers share an empty cache volume, which `cleanup` removes."""
    plan = serve.with_model(Plan(engine, host_network(), image, model, (), device))
    if plan.held:
        folder, options = model, []
    elif os.path.exists(model):
        folder = f"{_MODELS}/{Path(model).resolve().name}"
        options = local_model(engine, Path(model).resolve(), folder)
    else:
        folder, options = _download(plan), [mount("volume", volume(), _MODELS, "readonly")]
    cache = f"vllm-images-test-{uuid.uuid4().hex[:12]}"
    cleanup.callback(engine.run, "volume", "rm", "--force", cache, check=False)
    options.append(mount("volume", cache, "/cache"))
    if plan.held:  # It is tested with its recorded arguments, and sized as `serve` would size it.
        sizes = plan.kv_cache()
    else:  # `auto` fits the model's length to the cache, whichever model it is.
        sizes = ["--max-model-len=auto", *(["--kv-cache-memory-bytes=512M"] if device == "cpu" else [])]
    if device != "cpu":
        options.append(gpus.flag(engine))
    return Pod(plan, options, [folder, *sizes])
