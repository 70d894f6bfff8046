"""What would stop a server from starting, found before any time is spent on it."""

import errno
import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from vllm_images import gpus, hub, ui
from vllm_images.credentials import redact
from vllm_images.engine import Engine, endpoint, labels_of, look_into, require_image, shares_loopback
from vllm_images.network import Network, on_loopback
from vllm_images.serve.container import earlier_server
from vllm_images.serve.plan import Plan, mount, read_options, volume
from vllm_tools.image.start import api_key
from vllm_tools.spec.errors import ToolError

# On the host's network the image's user opens the port itself, and it is not root.
_LOWEST_HOST_PORT = 1024


def arguments(vllm_args: Sequence[str]) -> None:
    options = read_options(vllm_args)
    api_key.given(options, os.environ)
    for name in ("host", "port", "model"):
        if name in options:
            wanted = "MODEL" if name == "model" else f"--{name} {options[name]}"
            raise ToolError(
                f"`serve` sets vLLM's --{name} itself.", f"Give it before `--`: vllm-images serve {wanted}"
            )
    for name in ("uds", "grpc", "headless", "ssl-certfile"):
        if name in options:
            raise ToolError(
                f"`serve` runs a plain HTTP server on a port, which --{name} would change.",
                "Start the image with `docker run` for that.",
            )


def engine_fits(engine: Engine, device: str) -> None:
    address = redact(endpoint(engine))
    if (remote := urlsplit(address).hostname) and not on_loopback(address):
        raise ToolError(
            f"The engine is on {remote}, where this machine's ports and files are out of reach.",
            "Run `vllm-images serve` on that machine, or choose a local engine: unset DOCKER_HOST and "
            "DOCKER_CONTEXT, and run `docker context use default`.",
        )
    if device == "cuda" and not gpus.offered_flag(engine):
        raise ToolError(
            "The engine cannot give a container a GPU: it has no NVIDIA runtime and no CDI device.",
            "Install the NVIDIA Container Toolkit and restart the engine, or use --device cpu.",
            code="no-gpu",
        )


def free_address(engine: Engine, host: str, port: int) -> IPv4Address | IPv6Address:
    lowest = _LOWEST_HOST_PORT if engine.private else 1
    if not lowest <= port <= 65535:
        raise ToolError(f"Port {port} cannot be used.", f"Choose a --port from {lowest} to 65535.")
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else host)
        with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((str(address), port))
    except PermissionError:
        pass  # A low port, which the engine may open although we may not.
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ToolError(
                f"Port {port} on {host} is in use.",
                "Stop what listens there (`docker ps` shows an earlier server), or choose another --port.",
            ) from error
        raise ToolError(
            f"{host!r} is not an IP address of this machine.",
            "Use --host 127.0.0.1 for this machine alone, or 0.0.0.0 for all its addresses.",
        ) from error
    if name := earlier_server(engine, address, port):
        raise ToolError(
            f"Port {port} on {host} is in use: the server in {name} is starting on it.",
            f"Stop that one (`docker stop {name}`), or choose another --port.",
        )
    return address


def reach_loopback(plan: Plan) -> Plan:
    """A proxy or Hub mirror on this machine's loopback can be reached only from the host's network."""
    names = plan.network.loopback_proxies
    if on_loopback(os.environ.get("HF_ENDPOINT", "")) and not (plan.offline or os.path.exists(plan.model)):
        names.append("HF_ENDPOINT")
    if not names or plan.on_host_network:
        return plan
    setting = f"this machine's loopback ({', '.join(names)})"
    if not shares_loopback(plan.engine):
        ui.warn(
            f"a rootless or virtual-machine engine cannot reach {setting}. Use an address that it can reach."
        )
    elif plan.port < _LOWEST_HOST_PORT:
        ui.warn(f"the server can reach {setting} only with a --port from {_LOWEST_HOST_PORT} up.")
    else:
        ui.say(f"The container uses the host's network, so that it can reach {setting}.")
        return replace(plan, host_network=True)
    return plan


def image_fits(engine: Engine, image: str, device: str) -> None:
    labels = labels_of(require_image(engine, image))
    if (target := labels.get("vllm-images.target", "vllm-openai")) != "vllm-openai":
        raise ToolError(f"{image} is a {target} image, which starts no server.", "Use a vllm-openai image.")
    if (built_for := labels.get("vllm-images.device", device)) != device:
        raise ToolError(f"{image} was built for {built_for}, not {device}.", f"Add --device {built_for}.")


def model_source(engine: Engine, network: Network, model: str, image: str | None = None) -> hub.Access | None:
    """Raise if the model cannot be had. There is no answer for a folder, and one with a problem for a cached copy."""
    if os.path.exists(model):
        if not os.access(model, os.R_OK):
            raise ToolError(f"{model} is not readable by this user.", "Change its permissions.")
        if os.path.isdir(model) and not {"config.json", "params.json"} & set(os.listdir(model)):
            raise ToolError(
                f"The folder {model} holds no model: it has neither config.json nor params.json.",
                "Give the folder that has the model's configuration and weights.",
            )
        return None
    if not hub.is_model_name(model):
        raise ToolError(
            f"{model!r} is neither a folder here nor the name of a model.",
            "Give a Hugging Face name (OWNER/NAME) or the path of a model folder.",
        )
    access = hub.access(model, network)
    if access.problem and not _may_be_cached(engine, model, image):
        raise access.problem
    return access


def _may_be_cached(engine: Engine, model: str, image: str | None) -> bool:
    if engine.run("volume", "inspect", "--", volume(), check=False).returncode:
        return False
    # Looking into a volume takes an image. With none yet, the question waits until one is built.
    ours = ["images", "--quiet", "--filter=label=vllm-images.target=vllm-openai"]
    if not (image := image or engine.run(*ours).stdout.partition("\n")[0]):
        return True
    folder = f"/cache/huggingface/hub/models--{model.replace('/', '--')}/snapshots"
    cache = mount("volume", volume(), "/cache", "readonly")
    return look_into(engine, image, "test", "-d", folder, mount=cache).returncode != 1
