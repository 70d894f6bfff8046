"""What a probe knows: the vLLM it examines, where it may write, and whether it may use the GPU."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple

from vllm_tools.spec.advice import advise


class Context(NamedTuple):
    version: str
    device: str
    gpu: bool
    scratch: str

    def path(self, name: str) -> Path:
        return Path(self.scratch, name)

    def why_no_gpu(self) -> str | None:
        """The reason to skip work on the GPU, if there is one. The `gpu` finding reports the fault."""
        if not self.gpu:
            return "needs a GPU: pass --gpu"
        return "needs a GPU, and none is usable" if gpu_problem() else None

    def why_no_loading(self) -> str | None:
        """The reason why code compiled now cannot be loaded, if there is one."""
        if allows_execution(self.scratch):
            return None
        return f"no writable folder allows execution: {advise('temporary', folder='/tmp')}"


def allows_execution(folder: str) -> bool:
    return not os.statvfs(folder).f_flag & os.ST_NOEXEC


def gpu_problem() -> str | None:
    """Ask the driver itself, which costs no import of torch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the NVIDIA driver's libcuda.so.1 is not in this container"
    if code := driver.cuInit(0):
        return f"the NVIDIA driver found no usable GPU (cuInit returned {code})"
    return None
