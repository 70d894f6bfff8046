"""Processes that are forked after the imports, and wait until vLLM spawns an engine core or a worker.

A spare then takes the new process's place: it has the same parent, and gets the same variables, file descriptors
and pickled arguments. One that cannot do so executes the command that vLLM asked for.
"""

import fcntl
import multiprocessing.util
import os
import pickle
import re
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import popen_spawn_posix
from typing import Any, NamedTuple, NoReturn

from vllm_tools.image.start.fast import PROGRAM, note, settings
from vllm_tools.image.start.system import System

# A spawned process inherits descriptors under their numbers, so ours keep out of the way.
_HIGH_DESCRIPTOR = 512
# A spare keeps the numbers below this one for its job, so that the GPU's driver cannot take them.
_RESERVED_DESCRIPTORS = 256
# How long a spare waits. vLLM may have to download a tokenizer first.
_PATIENCE_SECONDS = 300


class Kind(NamedTuple):
    name: str
    """How vLLM's names for these processes begin."""
    number: int
    prepare: Callable[[], None]


class _Spare(NamedTuple):
    kind: str
    pid: int
    channel: socket.socket


class _Job(NamedTuple):
    command: list[str]
    descriptors: list[int]
    settings: settings.Settings


_waiting: list[_Spare] = []
_reserved: set[int] = set()
_lock = threading.Lock()
_launching = threading.local()


def _move_up(descriptor: int) -> int:
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    os.close(descriptor)
    return moved


def _obstacle() -> str:
    """Ask just after a fork: OpenBLAS ends its idle threads during one, and starts them when it needs them."""
    if sys.modules["torch"].cuda.is_initialized():
        return "CUDA has started"
    # NVML, which vLLM asks for the GPUs, leaves an idle thread of the driver's. CUDA can still start in a fork.
    names = [System().read(f"/proc/self/task/{thread}/comm") for thread in os.listdir("/proc/self/task")]
    others = [name for name in names if name and not re.fullmatch(r"cuda[0-9a-f]{8,}\n", name)]
    return "an import has started a thread" if len(others) > 1 else ""


def fork(kind: Kind, before_job: Callable[[], None]) -> None:
    """Returns only in the process that called it."""
    _fork(kind, before_job)
    if _waiting:
        timer = threading.Timer(_PATIENCE_SECONDS, _dismiss, [f"has spawned no process named {kind.name}"])
        timer.daemon = True
        timer.start()


def _dismiss(reason: str) -> None:
    """A spare is left if vLLM has given its processes other names, or starts them in another way."""
    with _lock:
        left, _waiting[:] = _waiting[:], []
    for spare in left:
        os.kill(spare.pid, signal.SIGKILL)
        os.waitpid(spare.pid, 0)
        spare.channel.close()
    if left:
        note(f"vLLM {reason}, so the fork for it was of no use.")


def _fork(kind: Kind, before_job: Callable[[], None]) -> None:
    for _ in range(kind.number):
        if sys.modules["torch"].cuda.is_initialized() or threading.active_count() > 1:
            return note(f"{_obstacle()}, so each {kind.name} imports vLLM itself.")
        ours, theirs = (socket.socket(fileno=_move_up(end.detach())) for end in socket.socketpair())
        sys.stdout.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if pid == 0:
            for channel in (ours, *(spare.channel for spare in _waiting)):
                channel.close()
            _waiting.clear()
            _stand_by(kind, theirs, before_job)
        theirs.close()
        if obstacle := _obstacle():
            ours.close()
            os.waitpid(pid, 0)
            return note(f"{obstacle}, so each {kind.name} imports vLLM itself.")
        ours.sendall(b"!")
        _waiting.append(_Spare(kind.name, pid, ours))


def _stand_by(kind: Kind, channel: socket.socket, before_job: Callable[[], None]) -> NoReturn:
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not channel.recv(1):
        os._exit(0)
    while max(_reserved, default=0) < _RESERVED_DESCRIPTORS:
        _reserved.add(os.open(os.devnull, os.O_RDONLY))
    inherited = dict(os.environ)
    kind.prepare()
    sign, received, _, _ = socket.recv_fds(channel, 1, 253)
    if not sign:
        os._exit(0)
    with channel, channel.makefile("rb") as stream:
        job: _Job = pickle.load(stream)
    received = [_move_up(descriptor) for descriptor in received]
    unreserved = sorted(set(job.descriptors) - _reserved)
    taken = [f"descriptor {number}" for number in unreserved if os.path.lexists(f"/proc/self/fd/{number}")]
    for number in _reserved.difference(job.descriptors):
        os.close(number)
    for descriptor, number in zip(received, job.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    signal.signal(signal.SIGINT, on_interrupt)
    if late := settings.adopt(job.settings, inherited) + taken:
        note(f"this {kind.name} imports vLLM itself, because it must start with its own {', '.join(late)}.")
        for spare in _waiting:
            os.kill(spare.pid, signal.SIGKILL)
            os.waitpid(spare.pid, 0)
        os.execv(job.command[0], job.command)
    before_job()
    code, *words = job.command[job.command.index("-c") + 1 :]
    sys.argv = ["-c", *words]
    exec(code, {})
    sys.exit()


def _hand_over(name: str, job: _Job) -> int | None:
    """The PID of the spare that has taken the job, if one could."""
    with _lock:
        if not (spare := next((each for each in _waiting if name.startswith(each.kind)), None)):
            return None
        _waiting.remove(spare)
    with suppress(OSError), spare.channel:
        socket.send_fds(spare.channel, [b"!"], job.descriptors)
        spare.channel.sendall(pickle.dumps(job))
        return spare.pid
    os.waitpid(spare.pid, 0)
    return None


def intercept(device: str) -> None:
    """Give the processes that multiprocessing spawns to the spares, as long as there are some."""
    launch, spawn = vars(popen_spawn_posix.Popen)["_launch"], multiprocessing.util.spawnv_passfds

    def named_launch(popen: Any, process: Any) -> None:
        _launching.name = process.name
        launch(popen, process)

    def spawn_or_hand_over(path: bytes, arguments: Sequence[Any], descriptors: Sequence[int]) -> int:
        command = [os.fsdecode(word) for word in arguments]
        if command[-1] != "--multiprocessing-fork":  # The resource tracker comes this way too.
            return spawn(path, arguments, descriptors)
        if os.fsdecode(path) != sys.executable:  # On some hosts, vLLM puts numactl in Python's place unasked.
            _dismiss(f"starts {_launching.name} through {os.path.basename(os.fsdecode(path))}")
            return spawn(path, arguments, descriptors)
        command[-3:-3] = [PROGRAM, device, "0", "0"]
        job = _Job(command, sorted(set(descriptors)), settings.current())
        return _hand_over(_launching.name, job) or spawn(path, command, descriptors)

    popen_spawn_posix.Popen._launch = named_launch  # type: ignore[attr-defined]
    multiprocessing.util.spawnv_passfds = spawn_or_hand_over  # type: ignore[assignment]
