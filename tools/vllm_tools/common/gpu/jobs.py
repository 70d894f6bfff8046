"""How many compilers may run at once. Unless MAX_JOBS limits them, FlashInfer starts two more than there are cores."""

import math

from vllm_tools.image.start.system import System

VARIABLE = "MAX_JOBS"
# What nvcc takes at most for one file of FlashInfer's CUTLASS modules.
BYTES_PER_JOB = 8 << 30
# What is left for the server that waits for them.
BYTES_FOR_VLLM = 8 << 30


def fitting(system: System, bytes_per_job: int = BYTES_PER_JOB, reserved: int = BYTES_FOR_VLLM) -> int:
    """At least one, and no more than the container's memory and cores allow."""
    cores = min(len(system.cores()), math.ceil(system.cpu_quota() or len(system.cores())))
    memory = system.memory()[0] or system.memory_limit() or 0
    return max(1, min(cores, (memory - reserved) // bytes_per_job))
