"""Checks that the disk which holds the engine's images has room for a build."""

import math
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

from vllm_images import ui
from vllm_images.build.request import Request
from vllm_images.engine import Engine, in_virtual_machine, uses_containerd_store
from vllm_images.private_engine import LABEL
from vllm_tools.spec.devices import DEVICES
from vllm_tools.spec.errors import ToolError

GB = 10**9
DISK_FLOOR = 2 * GB

TEST_TOOLS_GB = 3
WORKING_SPACE_GB = 4
# The containerd store holds a built layer as the builder's snapshot, compressed, and unpacked again for the image.
CONTAINERD_FACTOR = 2.4

CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")
CONTAINERD_CONFIG = Path("/etc/containerd/config.toml")
CONTAINERD_ROOT = Path("/var/lib/containerd")


def first_build_needs(engine: Engine, request: Request) -> int:
    """The bytes that the request takes on an engine with nothing cached."""
    device = DEVICES[request.device]
    images = device.size_gb + TEST_TOOLS_GB * bool({"vllm-test", "vllm-dev"} & set(request.targets))
    factor = CONTAINERD_FACTOR if uses_containerd_store(engine) else 1
    return math.ceil(images * factor + device.downloads_gb + WORKING_SPACE_GB) * GB


def _system_containerd_root(engine: Engine) -> Path | None:
    """Where the system's containerd keeps its data, if the engine's images are there.

    A containerd that dockerd starts for itself keeps them under Docker's own folder.
    """
    if not uses_containerd_store(engine) or LABEL in (engine.info.get("Labels") or []):
        return None
    config = {}
    with suppress(OSError, ValueError):
        config = tomllib.loads(CONTAINERD_CONFIG.read_text())
    socket = Path(config.get("grpc", {}).get("address") or CONTAINERD_SOCKET)
    # Docker 26 does not say which containerd it uses. It takes the system's whenever that one runs.
    address = (engine.info.get("Containerd") or {}).get("Address")
    in_use = Path(address).resolve() == socket.resolve() if address else socket.parent.exists()
    return Path(config.get("root") or CONTAINERD_ROOT) if in_use else None


def _free_bytes(folder: Path) -> int | None:
    """None if the folder is not on this machine. A folder that this user may not enter is judged by its parent."""
    try:
        return shutil.disk_usage(folder).free
    except PermissionError:
        return _free_bytes(folder.parent) if folder != folder.parent else None
    except OSError:
        return None


def check_disk(engine: Engine, request: Request) -> None:
    """How much a build needs depends on what is cached, so only a nearly full disk is refused."""
    containerd = _system_containerd_root(engine)
    folder = containerd or Path(engine.info["DockerRootDir"])
    if in_virtual_machine(engine) or (free := _free_bytes(folder)) is None:
        return
    needed = first_build_needs(engine, request)
    advice = f"A first build needs about {needed // GB} GB."
    if free < DISK_FLOOR:
        if containerd:
            setting = f"`root` in {CONTAINERD_CONFIG}"
        elif LABEL in (engine.info.get("Labels") or []):
            setting = "VLLM_IMAGES_STATE"
        else:
            setting = "`data-root` in Docker's daemon.json"
        raise ToolError(
            f"Only {free / GB:.1f} GB are free in {folder}. {advice}",
            f"Free some space (`docker system df` shows what Docker holds), or choose a larger disk with {setting}.",
            code="disk-full",
        )
    if free < needed:
        ui.warn(f"{free / GB:.1f} GB are free in {folder}. {advice}")
