"""The start-up check that a request to stop the container will reach the launcher."""

import os
import signal
from collections.abc import Iterator

from vllm_tools.image.start.findings import Start, problem
from vllm_tools.spec.findings import Finding

_SHELLS = ("ash", "bash", "dash", "ksh", "sh", "zsh")


def shell_as_init(start: Start) -> Iterator[Finding]:
    """The kernel drops a signal for which PID 1 has no handler, so the launcher cannot make up for this."""
    shell = os.path.basename(start.system.read("/proc/1/cmdline").partition("\0")[0])
    if shell not in _SHELLS:
        return
    ancestor = "self"
    while ancestor not in ("0", "1"):  # A process of `docker exec` descends from 0.
        ancestor = start.system.process(ancestor).get("PPid", "0")
    # A script with a trap catches the signal, and an interactive shell catches or ignores it.
    masks = (start.system.process("1").get(name, "0") for name in ("SigCgt", "SigIgn"))
    if ancestor == "1" and not any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks):
        yield problem(
            f"PID 1 is a shell ({shell}) that forwards no signal, so a stop will wait for its timeout and then "
            "kill vLLM.",
            f"{start.advice('exec')}.",
        )
