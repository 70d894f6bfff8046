"""Start-up checks of shared memory, /tmp and the caches."""

import os
from collections.abc import Iterator

from vllm_tools.image.start import caches
from vllm_tools.image.start.findings import GIB, MIB, Start, problem
from vllm_tools.image.start.system import nearest_existing, within, writable
from vllm_tools.spec.findings import Finding

# vLLM refuses to start unless its largest ring buffer fits. Pages are taken only as they are used.
_WORKER_RING = 240 * MIB
_SCHEDULER_RING = 160 * MIB
_COMPILE_CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_DEFAULT_HUB = f"{caches.CACHE}/huggingface/hub"
# Below these, a folder counts as full. A small model's compile caches take about 50 MB.
_CACHE_SPACE = 64 * MIB
_TEMPORARY_SPACE = 8 * MIB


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
        yield problem(
            f"/dev/shm has {free // MIB} MiB free, and vLLM's message queues need {needed // MIB} MiB.",
            start.advice("shared-memory", size=-(-needed // GIB)) + ".",
            fatal=free <= _WORKER_RING and backend in (None, "mp", "uni"),
        )


def temporary_folder(start: Start) -> Iterator[Finding]:
    folder = start.environ.get("TMPDIR") or "/tmp"
    fix = start.advice("temporary", folder=folder)
    fix += "." if folder == "/tmp" else ", or unset TMPDIR."
    if not writable(folder):
        yield problem(f"{folder} is not writable, and vLLM keeps its sockets there.", fix, fatal=True)
    elif _noexec(folder):
        yield problem(f"{folder} is mounted noexec, so kernels that are compiled there cannot load.", fix)


def socket_folder(start: Start) -> Iterator[Finding]:
    """A long TMPDIR has been dealt with by now, so this finds only a folder that the user chose for the sockets."""
    name, fits = caches.socket_folder(start.environ)
    if not fits:
        yield problem(
            f"{name} is too long for the path of a socket: it may have {caches.LONGEST_SOCKET_FOLDER} bytes.",
            f"set {caches.SOCKETS} to a shorter folder, such as /tmp.",
            fatal=True,
        )


def compile_caches(start: Start) -> Iterator[Finding]:
    # With no Triton and no compilation, a model may run without loading anything from the cache.
    may_work = start.image.device == "cpu" and not start.image.triton_cpu
    may_work = may_work and "enforce-eager" in start.options
    chosen = _chosen_folders(start)
    ours = [start.environ[name] for name in _COMPILE_CACHES if name not in chosen]
    if blocked := next((nearest_existing(folder) for folder in ours if not writable(folder)), None):
        yield problem(
            f"The cache folder {blocked} is not writable by user {start.uid}.",
            start.advice("cache", uid=start.uid) + ".",
            fatal=True,
        )
    elif blocked := next((nearest_existing(folder) for folder in ours if _noexec(folder)), None):
        yield problem(
            f"The cache folder {blocked} is mounted noexec, so compiled kernels cannot load from it.",
            start.advice("cache-noexec") + ".",
            fatal=not may_work,
        )
    for name, folder in chosen.items():
        unset = f"unset {name}, so that {caches.CACHE} is used"
        if not writable(folder):
            yield problem(
                f"{name} is {folder}, which user {start.uid} cannot write to.",
                f"{unset}, or {_make_writable(start, folder)}.",
                fatal=name in _COMPILE_CACHES,
            )
        elif name in _COMPILE_CACHES and _noexec(folder):
            yield problem(
                f"{name} is {folder}, which is mounted noexec, so compiled kernels cannot load from it.",
                f"{unset}, or mount that folder without noexec.",
                fatal=not may_work,
            )


def _chosen_folders(start: Start) -> dict[str, str]:
    """The cache variables that the user set, apart from those for models. Ours all lead through user-<uid>."""
    return {
        name: folder
        for name in caches.VARIABLES
        if name not in caches.MODEL_VARIABLES
        and (folder := start.environ.get(name))
        and f"/user-{start.uid}/" not in folder
    }


def _make_writable(start: Start, folder: str) -> str:
    existing = nearest_existing(folder)
    if existing == caches.ROOT_HOME and start.uid != 0:
        return start.advice("as-root")
    is_mounted = any(within(existing, mount) for mount in start.system.mount_points())
    if not is_mounted or os.statvfs(existing).f_flag & os.ST_RDONLY:
        place = caches.CACHE if within(folder, caches.CACHE) else os.path.realpath(folder)
        return start.advice("mount-writable", folder=place)
    return start.advice("hand-over", owner=os.stat(existing).st_uid, uid=start.uid)


def stranded_models(start: Start) -> str | None:
    """The model cache that is mounted under /root, if this user cannot use it and has named no other."""
    roots = caches.mounted_cache(caches.ROOT_HOME, "huggingface", start.system.mount_points())
    chosen_by_user = start.hub != _DEFAULT_HUB and not within(start.hub, caches.ROOT_HOME)
    if not roots or start.uid == 0 or chosen_by_user or (within(start.hub, roots) and _readable(roots)):
        return None
    return roots


def model_cache(start: Start) -> Iterator[Finding]:
    if roots := stranded_models(start):
        unset = "" if start.hub == _DEFAULT_HUB else f"unset {start.hub_variable} and "
        yield problem(
            f"A model cache is mounted at {roots}, where user {start.uid} cannot use it. "
            "Going on would download the models again.",
            f"{unset}mount it at {caches.IMAGE_HOME}/.cache/huggingface instead, or {start.advice('as-root')}.",
            fatal=True,
        )
        return
    if start.options.get("download-dir"):
        source, folder = "--download-dir", start.options["download-dir"]
    elif start.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        source, folder = "MODELSCOPE_CACHE", start.environ["MODELSCOPE_CACHE"]
    else:
        source, folder = start.hub_variable, start.hub
    if not writable(folder) and not start.offline:
        yield problem(
            f"The model cache {folder} ({source}) is not writable by user {start.uid}, so no model can be "
            "downloaded.",
            f"{_make_writable(start, folder)}. If the model is already there, set HF_HUB_OFFLINE=1.",
        )


def free_space(start: Start) -> Iterator[Finding]:
    """Only a warning, since a server whose caches are warm may write next to nothing."""
    needs = {start.environ[name]: _CACHE_SPACE for name in _COMPILE_CACHES}
    if not start.offline:
        needs[start.options.get("download-dir") or start.hub] = _CACHE_SPACE
    needs.setdefault(start.environ.get("TMPDIR") or "/tmp", _TEMPORARY_SPACE)
    mounts, reported = start.system.mount_points(), set()
    for folder in filter(writable, needs):
        usage = os.statvfs(nearest_existing(folder))
        free = usage.f_bavail * usage.f_frsize
        # Some file systems, such as those of object stores, report no totals.
        if usage.f_blocks and free < needs[folder]:
            left = f"{free // MIB} MiB"
        elif usage.f_files and not usage.f_favail:
            left = "no inodes"
        else:
            continue
        mount = max((mount for mount in mounts if within(folder, mount)), key=len, default="")
        if mount in reported:
            continue
        reported.add(mount)
        fix = (
            f"delete files from {mount}, or {start.advice('larger-volume')}"
            if mount
            else start.advice("root-full")
        )
        yield problem(
            f"{mount or 'The root file system'} is full: it has {left} left for {folder}.", f"{fix}."
        )


def _readable(folder: str) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _noexec(folder: str) -> bool:
    return bool(os.statvfs(nearest_existing(folder)).f_flag & os.ST_NOEXEC)
