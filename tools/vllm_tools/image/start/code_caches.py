"""Gives each version of the code compile caches of its own, and removes those that have fallen out of use.

vLLM loads a saved model if the files that it traced are the same, whatever a plugin or a patch did around them.
"""

import fcntl
import glob
import os
import re
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module

from vllm_tools.image.start import code_key
from vllm_tools.image.start.caches import PRIVATE_FOLDERS
from vllm_tools.image.start.commands import CODE_KEY
from vllm_tools.image.start.system import System, within

# The folders that were used last always stay, and so does any that was used within this time.
_KEPT, _KEPT_SECONDS = 5, 24 * 3600


def variables(environ: Mapping[str, str], key: str) -> dict[str, str]:
    """Our compile caches, moved into the folder of this key. A folder that the user chose stays where it is."""
    moved = {}
    for variable, name in PRIVATE_FOLDERS.items():
        ours = re.fullmatch(rf"(.*/user-\d+/cpu-\w+)(/code-\w+)?/{name}", environ.get(variable, ""))
        if ours and variable != "XDG_CACHE_HOME":  # That one holds downloads.
            moved[variable] = f"{ours[1]}/code-{key}/{name}"
    return moved


def enter(path: Sequence[str], program: str = "") -> None:
    """Point this process and its children at the caches of the code on this import path."""
    system = System()
    key = code_key.compute(path, system, program)
    moved = variables(os.environ, key)
    os.environ.update(moved | {CODE_KEY: key})
    for folder in set(map(os.path.dirname, moved.values())):
        # Only a mount outlives its container, and a build that imports vLLM must leave no folder in its image.
        if any(within(folder, mount) for mount in system.mount_points()):
            with suppress(OSError):  # The start-up checks report a cache that is not writable.
                hold(folder)


def hold(folder: str) -> None:
    """Mark the folder as used for as long as this process lives. A new one makes room for itself."""
    is_new = not os.path.isdir(folder)
    os.makedirs(folder, exist_ok=True)
    os.utime(folder)
    if is_new:
        _remove_unused(os.path.dirname(folder))
    lock = os.open(f"{folder}/in-use.lock", os.O_RDWR | os.O_CREAT, 0o666)
    os.set_inheritable(lock, True)
    fcntl.flock(lock, fcntl.LOCK_SH)


def _remove_unused(parent: str) -> None:
    for folder in sorted(glob.glob(f"{glob.escape(parent)}/code-*"), key=os.path.getmtime)[:-_KEPT]:
        with suppress(OSError):
            if os.path.getmtime(folder) < time.time() - _KEPT_SECONDS:
                with open(f"{folder}/in-use.lock", "ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # No server must find half a cache if this one is killed meanwhile.
                    os.rename(folder, removed := f"{parent}/code-removed-{os.urandom(4).hex()}")
                shutil.rmtree(removed)


def add_factor() -> None:
    """vLLM hashes each entry of this table into its cache paths, also under a VLLM_CACHE_ROOT of the user's."""
    try:
        envs = import_module("vllm.envs")
        envs.environment_variables["IMAGE_CODE"] = factor
        is_hashed = "environment_variables" in envs.compile_factors.__code__.co_names
    except (ImportError, AttributeError):
        is_hashed = False
    if not is_hashed:
        print(
            "vllm-images: warning: this vLLM hashes its settings in an unknown way, so it may load code that was "
            "compiled before a change to a model's remote code, or to any code if you set VLLM_CACHE_ROOT.\n"
            "  Fix: empty that cache after such a change, or set VLLM_DISABLE_COMPILE_CACHE=1.",
            file=sys.stderr,
        )


def factor() -> str:
    """What vLLM adds to its own hash. It asks once the model is loaded, and with it any remote code."""
    names = sorted(name for name in list(sys.modules) if name.startswith("transformers_modules."))
    files = (getattr(sys.modules[name], "__file__", None) or "" for name in names)
    remote = (code_key.file_digest(file) for file in files if not file.endswith("/__init__.py"))
    return " ".join([os.environ.get(CODE_KEY, ""), *filter(None, remote)])
