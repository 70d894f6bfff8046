"""Start-up checks of shared memory, /tmp and the caches."""

import os
from collections.abc import Iterator

from vllm_tools.launcher import caches
from vllm_tools.launcher.findings import GIB, MIB, Finding, Start
from vllm_tools.launcher.system import nearest_existing, within, writable

# vLLM refuses to start unless its largest ring buffer fits. Pages are taken only as they are used.
_WORKER_RING = 240 * MIB
_SCHEDULER_RING = 160 * MIB
_COMPILE_CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def shared_memory(start: Start) -> Iterator[Finding]:
    workers = int(
        start.options.number("tensor-parallel-size", 1) * start.options.number("pipeline-parallel-size", 1)
    )
    backend = start.options.get("distributed-executor-backend")
    on_cpu = start.image.device == "cpu" and start.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
    if not (on_cpu or workers > 1 or backend == "mp"):
        return  # One worker runs inside the engine's process, with no ring buffer.
    path = start.system.root + "/dev/shm"
    free = 0
    if os.path.isdir(path) and writable(path):
        usage = os.statvfs(path)
        free = usage.f_bavail * usage.f_frsize
    needed = _SCHEDULER_RING + workers * _WORKER_RING
    if free < needed:
        size = -(-needed // GIB)
        yield Finding(
            f"/dev/shm has {free // MIB} MiB free, and vLLM's message queues need {needed // MIB} MiB.",
            f"add --shm-size {size}g (Compose: shm_size: {size}g; Kubernetes: an emptyDir with "
            "medium: Memory at /dev/shm).",
            fatal=free <= _WORKER_RING and backend in (None, "mp", "uni"),
        )


def temporary_folder(start: Start) -> Iterator[Finding]:
    folder = start.environ.get("TMPDIR") or "/tmp"
    fix = f"add --tmpfs {folder}:exec (Kubernetes: an emptyDir at {folder})."
    if not writable(folder):
        yield Finding(f"{folder} is not writable, and vLLM keeps its sockets there.", fix, fatal=True)
    elif _noexec(folder):
        yield Finding(f"{folder} is mounted noexec, so kernels that are compiled there cannot load.", fix)


def compile_caches(start: Start) -> Iterator[Finding]:
    # With no Triton and no compilation, a model may run without loading anything from the cache.
    may_work = start.image.device == "cpu" and not start.image.triton_cpu
    may_work = may_work and "enforce-eager" in start.options
    folders = [start.environ[name] for name in _COMPILE_CACHES]
    if blocked := next((nearest_existing(folder) for folder in folders if not writable(folder)), None):
        yield Finding(
            f"The cache folder {blocked} is not writable by user {start.uid}.",
            f"mount a writable volume: -v vllm-cache:{caches.CACHE}. Give a host folder to that user with "
            f"`chown {start.uid} FOLDER`; in Kubernetes set fsGroup.",
            fatal=True,
        )
    elif blocked := next((nearest_existing(folder) for folder in folders if _noexec(folder)), None):
        yield Finding(
            f"The cache folder {blocked} is mounted noexec, so compiled kernels cannot load from it.",
            f"use a volume (-v vllm-cache:{caches.CACHE}), or --tmpfs {caches.CACHE}:exec.",
            fatal=not may_work,
        )


def model_cache(start: Start) -> Iterator[Finding]:
    hub = start.environ.get("HF_HUB_CACHE") or f"{start.environ['HF_HOME']}/hub"
    roots = caches.mounted_cache(caches.ROOT_HOME, "huggingface", start.system.mount_points())
    chosen_by_user = hub != f"{caches.CACHE}/huggingface/hub" and not within(hub, caches.ROOT_HOME)
    if roots and start.uid != 0 and not chosen_by_user and not (within(hub, roots) and _readable(roots)):
        yield Finding(
            f"A model cache is mounted at {roots}, where user {start.uid} cannot use it. "
            "Going on would download the models again.",
            f"mount it at {caches.IMAGE_HOME}/.cache/huggingface instead, or add --user 0.",
            fatal=True,
        )
    elif not writable(hub) and not _offline(start) and "download-dir" not in start.options:
        yield Finding(
            f"The model cache {hub} is not writable by user {start.uid}, so no model can be downloaded.",
            f"run as its owner (--user {os.stat(nearest_existing(hub)).st_uid}) with a writable mount, "
            "or set HF_HUB_OFFLINE=1 if the model is already there.",
        )


def _offline(start: Start) -> bool:
    return start.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes")


def _readable(folder: str) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _noexec(folder: str) -> bool:
    return bool(os.statvfs(nearest_existing(folder)).f_flag & os.ST_NOEXEC)
