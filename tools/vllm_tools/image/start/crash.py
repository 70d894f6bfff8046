"""Turns the end of a server that nobody asked to stop into a failure.

When a worker or the engine core dies, vLLM's API server shuts down in good order and exits with 0.
"""

import signal
from collections.abc import Mapping

from vllm_tools.image.start.findings import GIB, problem
from vllm_tools.image.start.system import System
from vllm_tools.spec.advice import advise
from vllm_tools.spec.findings import Finding

_KILLED = 128 + signal.SIGKILL
_NO_LIMIT = "the container has no memory limit of its own"


def explain(status: int, kills: int, system: System, environ: Mapping[str, str]) -> tuple[int, Finding]:
    """The launcher's exit status and message, given vLLM's status and the cgroup's kills since it started."""
    cause = f"vLLM ended with status {status}, and no stop signal was sent."
    if not kills:
        return status or 1, problem(cause, "look for the first error in vLLM's log above.", fatal=True)
    limit = system.memory_limit()
    reason = f"the container's memory limit is {limit / GIB:.1f} GiB" if limit else _NO_LIMIT
    more = advise("memory-limit" if limit else "free-memory", environ)
    fix = f"{more}, or use a smaller model, KV cache (--kv-cache-memory-bytes) or --max-model-len."
    victims = "1 process" if kills == 1 else f"{kills} processes"
    cause += f" The kernel killed {victims} for lack of memory: {reason}."
    return status or _KILLED, problem(cause, fix, fatal=True)
