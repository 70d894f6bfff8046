"""Start-up checks for mounts and files that are where the official image reads them, and this one does not."""

import glob
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from vllm_tools.image.start import caches, check_storage
from vllm_tools.image.start.findings import Start, problem
from vllm_tools.image.start.system import VENV, within, writable
from vllm_tools.spec.findings import Finding

# Where the libraries keep compiled code under the home folder, when no variable moves it.
_COMPILE_CACHES = (
    ".cache/flashinfer",
    ".cache/numba",
    ".cache/torch/inductor",
    ".cache/torch/kernels",
    ".cache/torch_extensions",
    ".cache/tvm-ffi",
    ".cache/vllm",
    ".cupy",
    ".nv",
    ".tilelang",
    ".triton",
)
_INDUCTOR_CACHE = "/tmp/torchinductor_"
# The official CUDA image installs into the system's Python, and the CPU image into another Python version.
_PACKAGE_FOLDERS = ("/usr/local/lib/python3*/*-packages", f"{VENV}/lib/python3*/site-packages")
_SYSTEM_FOLDER = f"/usr/local/lib/python3.{sys.version_info.minor}/dist-packages"
_SHOWN = 5


def unused_mounts(start: Start) -> Iterator[Finding]:
    used = [folder for name in caches.VARIABLES if (folder := start.environ.get(name))]
    # The caches go into a folder of their own below XDG_CACHE_HOME, so a mount beside that one is not used.
    filled = set(used) - {start.environ.get("XDG_CACHE_HOME")}
    stranded = check_storage.stranded_models(start)
    locked_out = start.uid != 0 and not os.access(start.system.root + caches.ROOT_HOME, os.X_OK)
    for mount in sorted(start.system.mount_points()):
        # The storage checks report on the model cache, and on each folder that a variable names.
        if any(within(folder, mount) for folder in used) or any(within(mount, folder) for folder in filled):
            continue
        if stranded and (within(mount, stranded) or within(stranded, mount)):
            continue
        unreachable = locked_out and within(mount, caches.ROOT_HOME)
        if _is_compile_cache(mount):
            fix = start.advice("move-mount", folder=caches.CACHE)
            if unreachable and mount == f"{caches.ROOT_HOME}/.cache/vllm":
                fix += f", or {start.advice('as-root')}"
            reason = "" if writable(mount) else f"user {start.uid} cannot write to it, and "
            yield problem(
                f"The mount at {mount} is not used: {reason}compiled code goes to "
                f"{start.environ['VLLM_CACHE_ROOT']} and the folders beside it.",
                f"{fix}.",
            )
        elif unreachable and not within(start.model, mount):
            yield problem(
                f"The mount at {mount} is not used: user {start.uid} cannot enter {caches.ROOT_HOME}.",
                f"mount it at {caches.IMAGE_HOME}{mount.removeprefix(caches.ROOT_HOME)} instead, "
                f"or {start.advice('as-root')}.",
            )


def _is_compile_cache(mount: str) -> bool:
    folders = [f"{home}/{name}" for home in (caches.ROOT_HOME, caches.IMAGE_HOME) for name in _COMPILE_CACHES]
    return mount.startswith(_INDUCTOR_CACHE) or any(within(mount, folder) for folder in folders)


def misplaced_modules(start: Start) -> Iterator[Finding]:
    """A hotfix or a plugin that the server would run without."""
    root = start.system.root
    for pattern in _PACKAGE_FOLDERS:
        for found in sorted(glob.glob(glob.escape(root) + pattern)):
            folder = found.removeprefix(root)
            if os.path.realpath(found) == os.path.realpath(start.site):
                continue
            mounts = sorted(mount for mount in start.system.mount_points() if within(mount, folder))
            for name in _unread(start, found, mounts)[:_SHOWN]:
                entry = f"{folder}/{name}".rstrip("/")
                for path in [mount for mount in mounts if within(mount, entry)] or [entry]:
                    yield problem(
                        f"{path} is not used: vLLM's packages are in {start.site}, so it would run without it.",
                        f"{'mount it at' if path in mounts else 'copy or mount it to'} "
                        f"{start.site}{path.removeprefix(folder)} instead.",
                        fatal=True,
                    )


def _unread(start: Start, found: str, mounts: list[str]) -> list[str]:
    """The names in a package folder that are meant for the server, and that it will not import."""
    if not os.access(found, os.R_OK | os.X_OK):
        return [""]
    names = sorted(set(os.listdir(found)) - {"__pycache__", "lost+found"})
    if found in start.import_path:
        # Python does not lay a part of a package over the installed one.
        parts = [name for name in names if not os.path.exists(f"{found}/{name}/__init__.py")]
        return [name for name in parts if os.path.exists(f"{start.site}/{name}/__init__.py")]
    if found != start.system.root + _SYSTEM_FOLDER:
        return names
    # The system's Python reads this one, so it may hold packages that were installed for a tool.
    records = (record.read_bytes() for record in Path(found).glob("*.dist-info/RECORD"))
    installed = {
        os.fsdecode(row).split(",")[0].split("/")[0] for text in records for row in text.splitlines()
    }
    return [
        name
        for name in names
        if name == "vllm"
        or any(within(mount, f"{_SYSTEM_FOLDER}/{name}") for mount in mounts)
        or (name not in installed and os.path.exists(f"{start.site}/{name}"))
    ]
