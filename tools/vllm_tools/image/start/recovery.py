"""Removes what a kill during compilation leaves behind.

Inductor has g++ write straight to the final path and later trusts any file that it finds there, so one
cut-off library would fail every later start. Triton, numba and model downloads rename finished files,
FlashInfer's ninja redoes unfinished steps, and the kernel releases a dead process's locks.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

# While another server uses the cache, a younger file may still be in the compiler's hands.
_SETTLED_SECONDS = 60


def claim(cache_root: str, folders: Iterable[str]) -> list[str]:
    """Delete cut-off files in `folders` and return their paths.

    From then on this process and what it executes count as a user of `cache_root`.
    """
    os.makedirs(cache_root, exist_ok=True)
    lock = os.open(os.path.join(cache_root, "servers.lock"), os.O_RDWR | os.O_CREAT, 0o666)
    os.set_inheritable(lock, True)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        written_before = float("inf")
    except OSError:
        written_before = time.time() - _SETTLED_SECONDS
    removed = []
    for path in _candidates(folders):
        with suppress(OSError):
            if not _complete(path) and os.path.getmtime(path) < written_before:
                os.unlink(path)
                removed.append(path)
    with suppress(OSError):  # Some network file systems have no locks.
        fcntl.flock(lock, fcntl.LOCK_SH)
    return removed


def _candidates(folders: Iterable[str]) -> Iterator[str]:
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                if name.endswith((".so", ".gch")) or name == "vllm_compile_cache.py":
                    yield os.path.join(parent, name)


def _complete(path: str) -> bool:
    with open(path, "rb") as file:
        head = file.read(64)
    if path.endswith(".gch"):
        return head.startswith(b"gpch")  # gcc writes this mark last.
    if path.endswith(".py"):
        return bool(head)
    if len(head) < 64 or not head.startswith(b"\x7fELF"):
        return False
    # The section table is the end of a linked library.
    table, entry_size, entries = struct.unpack("<40xQ10xHH2x", head)
    return bool(table + entry_size * entries <= os.path.getsize(path))
