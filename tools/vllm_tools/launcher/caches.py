"""Where caches go: models are shared, and compiled code is kept apart by user and by CPU model.

Every Python start runs this, so it imports little. A variable that is already set is left alone.
"""

import os
import zlib
from _collections_abc import Mapping  # collections.abc would import collections

from vllm_tools.launcher.system import System, within, writable

CACHE = "/cache"
IMAGE_HOME = "/home/vllm"
ROOT_HOME = "/root"

# Each variable's folder under user-<uid>/<cpu key>.
PRIVATE_FOLDERS = {
    "CUDA_CACHE_PATH": "cuda",
    "CUPY_CACHE_DIR": "cupy",
    "CUTE_DSL_CACHE_DIR": "cute-dsl",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "NUMBA_CACHE_DIR": "numba",
    "TILELANG_CACHE_DIR": "tilelang",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "TRITON_CACHE_DIR": "triton",
    "TRITON_HOME": "triton-home",
    "TVM_FFI_CACHE_DIR": "tvm-ffi",
    "VLLM_CACHE_ROOT": "vllm",
    "XDG_CACHE_HOME": "xdg",
}

# The /proc/cpuinfo fields that decide what -march=native produces, on x86 and on Arm.
_CPU_IDENTITY = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "CPU variant")


def cpu_key(system: System) -> str:
    cpu = system.cpu()
    identity = [cpu.get(field, "") for field in _CPU_IDENTITY] + sorted(system.cpu_flags())
    return f"cpu-{zlib.crc32(os.fsencode(' '.join(identity))):08x}"


def mounted_cache(home: str, name: str, mounts: set[str]) -> str | None:
    """`home`/.cache/`name`, if the user mounted it, a folder above it, or its `hub`."""
    folder = f"{home}/.cache/{name}"
    return folder if any(within(f"{folder}/hub", mount) for mount in mounts) else None


def variables(environ: Mapping[str, str], uid: int, system: System) -> dict[str, str]:
    """The variables to add to `environ`."""
    mounts = system.mount_points()
    home = environ.get("HOME") or "/"
    if uid == 0 and home == IMAGE_HOME and any(within(mount, ROOT_HOME) for mount in mounts):
        home = ROOT_HOME
    homes = [home, IMAGE_HOME] if uid else [home, ROOT_HOME, IMAGE_HOME]

    def mounted(name: str) -> str | None:
        return next(filter(None, (mounted_cache(folder, name, mounts) for folder in homes)), None)

    chosen = environ.get("XDG_CACHE_HOME")
    models = f"{chosen}/huggingface" if chosen else mounted("huggingface") or f"{CACHE}/huggingface"
    user = f"{chosen or mounted('vllm') or CACHE}/user-{uid}"
    private = f"{user}/{cpu_key(system)}"

    wanted = {name: f"{private}/{folder}" for name, folder in PRIVATE_FOLDERS.items()}
    wanted["HF_HOME"] = models
    wanted["MODELSCOPE_CACHE"] = f"{mounted('modelscope') or f'{chosen or CACHE}/modelscope'}/hub"
    if not writable(models):
        wanted["HF_MODULES_CACHE"] = f"{user}/huggingface-modules"
        wanted["HF_XET_CACHE"] = f"{user}/huggingface-xet"
    if not os.path.exists(f"{home}/.config/vllm") and not environ.get("XDG_CONFIG_HOME"):
        wanted["VLLM_CONFIG_ROOT"] = f"{user}/config"
    # getpass.getuser(), which torch calls on import, raises for a UID with no passwd entry.
    if uid and not environ.get("LOGNAME"):
        wanted["USER"] = "vllm"
    added = {name: value for name, value in wanted.items() if not environ.get(name)}

    # A home with something mounted in it (.aws, .netrc) must stay, writable or not.
    if home == "/" or (home == IMAGE_HOME and not any(within(mount, home) for mount in mounts)):
        home = user
    if home != environ.get("HOME"):
        added["HOME"] = home
    return added


def share(folder: str) -> None:
    """Create `folder` so that whoever may write in its parent may write to all that it will hold."""
    mode = os.stat(os.path.dirname(folder)).st_mode & 0o2777
    os.mkdir(folder)
    os.chmod(folder, mode)
    # A default ACL replaces the umask below this folder, and nowhere else. The kernel's format is
    # version 2, then tag, permissions and an unused ID for the owner, the group and the others.
    entries = ((0x01, mode >> 6), (0x04, mode >> 3), (0x20, mode))
    acl = b"".join(bytes([tag, 0, bits & 7, 0, 255, 255, 255, 255]) for tag, bits in entries)
    os.setxattr(folder, "system.posix_acl_default", bytes([2, 0, 0, 0]) + acl)


def configure() -> None:
    system, uid = System(), os.getuid()
    os.environ.update(variables(os.environ, uid, system))
    if CACHE not in system.mount_points():
        return
    # Either may exist already or be impossible. The start-up checks report what matters.
    for create in (lambda: os.mkdir(f"{CACHE}/user-{uid}", 0o700), lambda: share(f"{CACHE}/huggingface")):
        try:
            create()
        except OSError:
            continue
