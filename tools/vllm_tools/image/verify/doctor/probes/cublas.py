"""The cuBLAS that torch links, whether it comes from a wheel or from the system, is not a faulty version."""

import ctypes
import os
import re
import subprocess
from collections.abc import Iterator

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes.libraries import libraries_of
from vllm_tools.image.verify.gate import cublas
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.findings import Finding


def probe(context: Context) -> Iterator[Finding]:
    if context.device == "cuda":
        yield cublas.judge(_linked() or cublas.wheels(Environment.current()), "fault")
    else:
        yield Finding(cublas.CHECK, "skipped", "only vLLM for CUDA uses cuBLAS")


def _linked() -> dict[str, str]:
    """Empty where torch finds cuBLAS only by searching Python's path for its wheel."""
    for library in libraries_of("torch"):
        if library.name == "libtorch_cuda.so":
            listed = subprocess.run(["ldd", library], capture_output=True, text=True, errors="replace").stdout
            if found := re.search(r"(?:=> |\t)(/.*/libcublas\.so[.\d]*) \(0x", listed):
                return {os.path.normpath(found[1]): _version(found[1])}
    return {}


def _version(path: str) -> str:
    """cuBLAS tells its major, minor and patch numbers without a GPU."""
    library, numbers = ctypes.CDLL(path), [ctypes.c_int() for _ in range(3)]
    for index, number in enumerate(numbers):
        library.cublasGetProperty(index, ctypes.byref(number))
    return ".".join(str(number.value) for number in numbers)
