"""Asks NVIDIA's driver for its version and its GPUs.

Initialising the driver starts threads, which would take an init's signals, and the loader reads LD_LIBRARY_PATH only
when a process starts. So `ask` runs this file in a process of its own, and it imports only the standard library.
"""

import ctypes
import json
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

LIBRARY = "libcuda.so.1"
# A large machine whose driver is not in persistence mode needs some seconds for each GPU.
SECONDS = 60
_CAPABILITY_ATTRIBUTES = (75, 76)


class Gpu(NamedTuple):
    handle: int
    name: str
    capability: tuple[int, int]

    def __str__(self) -> str:
        return "{} (compute capability {}.{})".format(self.name, *self.capability)


class Driver(NamedTuple):
    cuda: tuple[int, int]
    """The newest CUDA version that it supports."""
    error: int
    """What cuInit returned."""
    gpus: list[Gpu]
    """The first visible GPU of each compute capability."""


def examine(library: ctypes.CDLL) -> Driver:
    """Initialises the driver in this process."""
    version = _number(library.cuDriverGetVersion)
    gpus: dict[tuple[int, int], Gpu] = {}
    error = library.cuInit(0)
    for index in range(0 if error else _number(library.cuDeviceGetCount)):
        handle = _number(library.cuDeviceGet, index)
        major, minor = (
            _number(library.cuDeviceGetAttribute, each, handle) for each in _CAPABILITY_ATTRIBUTES
        )
        name = ctypes.create_string_buffer(256)
        library.cuDeviceGetName(name, len(name), handle)
        gpus.setdefault((major, minor), Gpu(handle, name.value.decode(errors="replace"), (major, minor)))
    return Driver((version // 1000, version % 1000 // 10), error, list(gpus.values()))


def _number(function: Any, *arguments: int) -> int:
    result = ctypes.c_int()
    if error := function(ctypes.byref(result), *arguments):
        raise OSError(f"{function.__name__} returned CUDA error {error}")
    return result.value


def ask(environ: Mapping[str, str], library: str = LIBRARY) -> Driver | None:
    """What a process with these variables would find. None if it has no driver; OSError if that does not answer."""
    if not (answer := json.loads(_output([sys.executable, "-IS", __file__, library], environ))):
        return None
    (major, minor), error, gpus = answer
    return Driver((major, minor), error, [Gpu(handle, name, tuple(pair)) for handle, name, pair in gpus])


def _output(command: list[str], environ: Mapping[str, str]) -> str:
    """The last line. The launcher holds SIGTERM back at this point, so a pending one ends the wait."""
    import subprocess  # A CPU image's start would pay for this too.

    process = subprocess.Popen(
        command, env=environ, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline and signal.SIGTERM not in signal.sigpending():
        try:
            output, errors = process.communicate(timeout=0.2)
        except subprocess.TimeoutExpired:
            continue
        if process.returncode:
            raise OSError(
                errors.strip().rpartition("\n")[2] or f"it crashed with status {process.returncode}"
            )
        return output.splitlines()[-1]
    process.kill()
    # A process that hangs in the driver may not die.
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=1)
    raise OSError("it gave no answer in time")


def _main(name: str) -> None:
    try:
        library = ctypes.CDLL(name)
    except OSError:
        print("null")
    else:
        print(json.dumps(examine(library)))


if __name__ == "__main__":
    _main(sys.argv[1])
