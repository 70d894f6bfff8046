"""Start-up checks for mounts and files that are where the official image reads them, and this one does not."""

import glob
import os
from collections.abc import Iterator

from vllm_tools.launcher import caches, check_storage
from vllm_tools.launcher.findings import Finding, Start
from vllm_tools.launcher.system import VENV, within, writable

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
            fix = (
                f"mount that volume at {caches.CACHE} instead{start.advice('', ' (volumeMounts.mountPath)')}"
            )
            if unreachable and mount == f"{caches.ROOT_HOME}/.cache/vllm":
                fix += f", or {start.run_as(0)}"
            reason = "" if writable(mount) else f"user {start.uid} cannot write to it, and "
            yield Finding(
                f"The mount at {mount} is not used: {reason}compiled code goes to "
                f"{start.environ['VLLM_CACHE_ROOT']} and the folders beside it.",
                f"{fix}.",
            )
        elif unreachable and not within(start.model, mount):
            yield Finding(
                f"The mount at {mount} is not used: user {start.uid} cannot enter {caches.ROOT_HOME}.",
                f"mount it at {caches.IMAGE_HOME}{mount.removeprefix(caches.ROOT_HOME)} instead, "
                f"or {start.run_as(0)}.",
            )


def _is_compile_cache(mount: str) -> bool:
    folders = [f"{home}/{name}" for home in (caches.ROOT_HOME, caches.IMAGE_HOME) for name in _COMPILE_CACHES]
    return mount.startswith(_INDUCTOR_CACHE) or any(within(mount, folder) for folder in folders)


def misplaced_modules(start: Start) -> Iterator[Finding]:
    root, mounts = start.system.root, start.system.mount_points()
    for pattern in _PACKAGE_FOLDERS:
        for found in sorted(glob.glob(glob.escape(root) + pattern)):
            if found == start.site or found in start.import_path or not os.access(found, os.R_OK):
                continue
            folder = found.removeprefix(root)
            mounted = sorted(mount for mount in mounts if within(mount, folder) and mount != folder)
            for mount in mounted:
                yield Finding(
                    f"The mount at {mount} is not used: this image's Python does not read {folder}.",
                    f"mount it at {start.site}{mount.removeprefix(folder)} instead.",
                )
            # A Dockerfile's COPY, or a mount of the whole folder. Other names may be for the system's Python.
            for name in sorted(set(os.listdir(found)) - {"__pycache__"}):
                path = f"{folder}/{name}"
                if os.path.exists(f"{start.site}/{name}") and not any(within(m, path) for m in mounted):
                    yield Finding(
                        f"{path} is not used: this image's Python does not read {folder}.",
                        f"copy or mount those files into {start.site}/{name} instead.",
                    )
                    break
