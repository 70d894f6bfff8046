"""The variables that the launcher sets for a program in a CUDA image."""

import os
from collections.abc import Mapping

from vllm_tools.common.gpu import compat, jobs
from vllm_tools.image.start.system import System

_NVCC = "/usr/local/cuda/bin/nvcc"


def variables(environ: Mapping[str, str], system: System) -> dict[str, str]:
    """There are none in a CPU image."""
    if not os.path.exists(system.root + _NVCC):
        return {}
    limit = {} if environ.get(jobs.VARIABLE) else {jobs.VARIABLE: str(jobs.fitting(system))}
    return limit | compat.variables(environ, system.root)
