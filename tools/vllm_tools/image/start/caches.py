"""Where caches go: models are shared, and compiled code is kept apart by user and by instruction set.

Every Python start runs this, so it imports little. A variable that is already set is left alone.
"""

import os
import zlib
from _collections_abc import Mapping  # collections.abc would import collections

from vllm_tools.image.start.system import System, within, writable

CACHE = "/cache"
IMAGE_HOME = "/home/vllm"
ROOT_HOME = "/root"

# Each variable's folder under user-<uid>/<cpu key>. code_caches.py adds the code's key before anything compiles.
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
# Every variable that names a cache folder, whoever sets it.
MODEL_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "MODELSCOPE_CACHE")
VARIABLES = (*PRIVATE_FOLDERS, *MODEL_VARIABLES, "HF_MODULES_CACHE", "HF_XET_CACHE", "VLLM_ASSETS_CACHE")

SOCKETS = "VLLM_RPC_BASE_PATH"
# A socket's path may have 107 bytes, and vLLM adds a slash and a UUID to the folder.
LONGEST_SOCKET_FOLDER = 70

# What Debian puts in /root.
_SKELETON = {".bashrc", ".profile"}
# How the names of x86's instruction sets begin. Its other flags vary with the kernel, the microcode and the hypervisor.
_X86_SETS = (
    *(
        "sse",
        "ssse",
        "pni",
        "avx",
        "amx",
        "apx",
        "fma",
        "f16c",
        "xop",
        "bmi",
        "abm",
        "tbm",
        "adx",
        "popcnt",
        "mov",
    ),
    *("aes", "vaes", "pclmul", "vpclmul", "gfni", "sha", "cx16", "lahf", "cmpcc", "3dnow"),
)
# On Arm every flag is an instruction set, and the core decides the length of SVE's vectors.
_ARM_CORE = ("CPU implementer", "CPU part", "CPU variant")


def cpu_key(system: System) -> str:
    """The same for CPUs that can run each other's -march=native code."""
    cpu = system.cpu()
    sets = sorted(flag for flag in system.cpu_flags() if "Features" in cpu or flag.startswith(_X86_SETS))
    identity = [cpu.get(field, "") for field in _ARM_CORE] + sets
    return f"cpu-{zlib.crc32(os.fsencode(' '.join(identity))):08x}"


def mounted_cache(home: str, name: str, mounts: set[str]) -> str | None:
    """`home`/.cache/`name`, if the user mounted it, a folder above it, its `hub` or a model in that."""
    folder = f"{home}/.cache/{name}"
    hub = f"{folder}/hub"
    return folder if any(within(hub, mount) or within(mount, hub) for mount in mounts) else None


def socket_folder(environ: Mapping[str, str]) -> tuple[str, bool]:
    """The variable that places vLLM's sockets, and whether they fit there. vLLM's default is Python's."""
    name = next(filter(environ.get, (SOCKETS, "TMPDIR", "TEMP", "TMP")), "TMPDIR")
    return name, len(os.fsencode(environ.get(name, ""))) <= LONGEST_SOCKET_FOLDER


def variables(environ: Mapping[str, str], uid: int, system: System) -> dict[str, str]:
    """The variables to add to `environ`."""
    mounts = system.mount_points()
    home = environ.get("HOME") or "/"
    if uid == 0 and home == IMAGE_HOME and any(within(mount, ROOT_HOME) for mount in mounts):
        home = ROOT_HOME
    elif uid and home == ROOT_HOME and not os.access(system.root + home, os.X_OK):
        home = IMAGE_HOME  # The image was built for root, and runs as another user.
    homes = [home, IMAGE_HOME] if uid else [home, ROOT_HOME, IMAGE_HOME]
    if CACHE in mounts and environ.get("SINGULARITY_CONTAINER"):
        homes = [IMAGE_HOME]  # Apptainer, which sets that name too, mounts the user's home unasked.

    def supplied(name: str) -> str | None:
        """A cache in a home folder: mounted there, or copied there by a derived image."""
        for folder in homes:
            if mounted_cache(folder, name, mounts) or os.path.isdir(
                f"{system.root}{folder}/.cache/{name}/hub"
            ):
                return f"{folder}/.cache/{name}"
        return None

    chosen = environ.get("XDG_CACHE_HOME")
    models = f"{chosen}/huggingface" if chosen else supplied("huggingface") or f"{CACHE}/huggingface"
    compiled = chosen or supplied("vllm")
    user = f"{compiled if compiled and writable(compiled) else CACHE}/user-{uid}"
    private = f"{user}/{cpu_key(system)}"

    wanted = {name: f"{private}/{folder}" for name, folder in PRIVATE_FOLDERS.items()}
    wanted["HF_HOME"] = models
    wanted["MODELSCOPE_CACHE"] = f"{supplied('modelscope') or f'{CACHE}/modelscope'}/hub"
    if not writable(environ.get("HF_HOME") or models):
        wanted["HF_MODULES_CACHE"] = f"{user}/huggingface-modules"
        wanted["HF_XET_CACHE"] = f"{user}/huggingface-xet"
    if not environ.get("HF_HOME") and os.path.isfile(
        system.root + (token := f"{home}/.cache/huggingface/token")
    ):
        wanted["HF_TOKEN_PATH"] = token
    if not os.path.exists(f"{system.root}{home}/.config/vllm") and not environ.get("XDG_CONFIG_HOME"):
        wanted["VLLM_CONFIG_ROOT"] = f"{user}/config"
    # getpass.getuser(), which torch calls on import, raises for a UID with no passwd entry.
    # A user with an entry keeps that name, because torch names a folder in /tmp after it, and Apptainer shares /tmp.
    if uid and not environ.get("LOGNAME") and f":x:{uid}:" not in system.read("/etc/passwd"):
        wanted["USER"] = "vllm"
    if not socket_folder(environ)[1]:
        wanted[SOCKETS] = "/tmp" if writable(f"{system.root}/tmp") else "/dev/shm"
    added = {name: value for name, value in wanted.items() if not environ.get(name)}

    # An unused home moves too, for the libraries that have no variable. One with files (.aws) must stay.
    # Dockerfiles that assume root expect /root, so that moves only when it is read-only.
    movable = home == IMAGE_HOME or (home == ROOT_HOME and not writable(system.root + home))
    if home == "/" or (movable and home not in mounts and _empty(system.root + home)):
        home = user
    if home != environ.get("HOME"):
        added["HOME"] = home
    return added


def _empty(folder: str) -> bool:
    return not (os.access(folder, os.R_OK) and set(os.listdir(folder)) - _SKELETON)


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
    try:
        os.makedirs(f"{CACHE}/user-{uid}", 0o700, exist_ok=True)
        share(f"{CACHE}/huggingface")
    except OSError:
        pass  # It exists already, or cannot be made. The start-up checks report what matters.
