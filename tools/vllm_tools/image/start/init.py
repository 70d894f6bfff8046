"""A minimal init: forwards signals, reaps orphans, and puts a deadline on stopping."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

STOP_VARIABLE = "STOP_GRACE_SECONDS"

_STOP = {signal.SIGTERM, signal.SIGINT}
_FORWARDED = _STOP | {signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_WATCHED = _FORWARDED | {signal.SIGCHLD}
_FROM_TERMINAL = 0x80  # SI_KERNEL: the whole foreground group has already received it.
_PR_SET_PDEATHSIG = 1


def execute(command: list[str]) -> NoReturn:
    """Become `command`, with the signal state that a program expects."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that.
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"vllm-images: error: cannot run {command[0]}: {error.strerror}.", file=sys.stderr, flush=True)
        os._exit(127)


def supervise(command: list[str], grace: float | None, unasked: Callable[[int], int] | None = None) -> int:
    """Run `command` and return its exit status.

    If it still runs `grace` seconds after a request to stop, it is ended, with status 128 + that signal.
    If it ends with no such request, `unasked` is given its status and decides ours.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A parent may have left it ignored.
    signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    child = os.fork()
    if child == 0:
        if sys.platform == "linux":  # SIGKILL cannot be forwarded, so the kernel passes it on.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        execute(command)

    deadline, stopped_by = None, 0
    signals: set[int] = set()
    while True:
        if deadline is None:
            received: signal.struct_siginfo | None = signal.sigwaitinfo(_WATCHED)
        else:
            received = signal.sigtimedwait(_WATCHED, max(0, deadline - time.monotonic()))
        if received is None:
            message = f"vLLM did not stop within {grace:g} s; ending it. {STOP_VARIABLE} gives it longer."
            print(f"vllm-images: {message}", file=sys.stderr)
            os.kill(child, signal.SIGKILL)
            return 128 + stopped_by
        if received.si_signo == signal.SIGCHLD:
            if (status := _reap(child)) is not None:
                asked = signals & _STOP or status - 128 in signals
                return unasked(status) if unasked and not asked else status
            continue
        signals.add(received.si_signo)
        if received.si_code != _FROM_TERMINAL:
            os.kill(child, received.si_signo)
        if received.si_signo in _STOP and grace is not None and deadline is None:
            deadline, stopped_by = time.monotonic() + grace, received.si_signo


def _reap(child: int) -> int | None:
    """Collect the processes that have ended, and return `child`'s status if it is one of them."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return None
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
