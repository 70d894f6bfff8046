"""Servers under the rules of the restricted pod in deploy/kubernetes, with no way to the Hub."""

import glob
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_images import gpus, serve, ui
from vllm_images.engine import Engine, run_container
from vllm_images.model import Model, resolved
from vllm_images.network import host_network
from vllm_images.serve.container import Server
from vllm_images.serve.plan import ON_LOOPBACK, Plan, local_model, mount, volume
from vllm_tools.image.start.key_middleware import OPEN_VARIABLE
from vllm_tools.spec.errors import ToolError

# As OpenShift assigns it: an ID that the image does not know, in group 0.
USER = "54321:0"
RESTRICTIONS = (
    *("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
    *("--tmpfs=/tmp:exec,mode=1777", "--shm-size=1g"),
)
_MODELS = "/models"
# Prints the snapshot's folder.
_DOWNLOAD = "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"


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
        # An image may open routes on purpose, which would hide whether its key can cover them.
        variables = ON_LOOPBACK | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", OPEN_VARIABLE: ""}
        options = [f"--user={USER}", *RESTRICTIONS, *self.options, network]
        options += [f"--env={name}={value}" for name, value in variables.items()]
        command = [*self.arguments, *listen, f"--api-key={key}", "--served-model-name", plan.model]
        with plan.created("test", [*options, "--", plan.image, *command]) as server:
            plan.engine.run("start", server.name)
            yield replace(server, headers={"Authorization": f"Bearer {key}"})


def _download(plan: Plan) -> str:
    """Into the volume that `serve` uses, so that it happens once. Returns the folder as the server will see it."""
    locked = None if plan.offline else resolved(Model(plan.model), plan.network).locked
    command = ["-c", _DOWNLOAD, plan.model, *map(glob.escape, locked.files if locked else ["config.json"])]
    engine = replace(plan.engine, env=plan.engine.env | plan.variables())
    options = [*plan.container()[0], *plan.download_network(), "--no-healthcheck", "--entrypoint=python3"]
    options += ["--env=HF_HUB_CACHE=/cache/huggingface/hub", f"--env=HF_HUB_OFFLINE={int(plan.offline)}"]
    with ui.step(f"Downloading {plan.model}"):
        done = run_container(engine, "test", plan.image, options, command)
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
        # Only inside the Hub's cache does vLLM follow a snapshot's links to Sentence Transformers modules.
        options.append(f"--env=HF_HUB_CACHE={_MODELS}/huggingface/hub")
    cache = f"vllm-images-test-{uuid.uuid4().hex[:12]}"
    cleanup.callback(engine.run, "volume", "rm", "--force", cache, check=False)
    options.append(mount("volume", cache, "/cache"))
    if plan.held:  # It is tested with its recorded arguments, and sized as `serve` would size it.
        sizes = plan.kv_cache()
    else:  # `auto` fits the model's length to the cache, whichever model it is.
        sizes = ["--max-model-len=auto", *(["--kv-cache-memory-bytes=512M"] if device == "cpu" else [])]
    if device != "cpu":
        options.append(gpus.flag(engine))
    return Pod(plan, options, [folder, *sizes, *plan.dtype()])
