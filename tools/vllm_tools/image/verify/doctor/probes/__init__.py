"""Live checks. Each module has `probe(context) -> Iterator[Finding]` and runs in a process of its own.

A probe yields what it found, and may simply raise: the runner turns that into a fault with the fix below.
"""

from typing import NamedTuple

REINSTALL = "rebuild the image, or reinstall"


class Probe(NamedTuple):
    check: str
    module: str
    fix: str
    isolated: bool = (
        False  # It imports nothing that it checks, so PYTHONPATH must not replace what it imports.
    )


def _probe(check: str, module: str, fix: str, isolated: bool = False) -> Probe:
    return Probe(check, f"{__name__}.{module}", fix, isolated)


PROBES = (
    _probe("gate", "gate", "rebuild the image: its package metadata cannot be read", isolated=True),
    _probe("libraries", "libraries", "install ldd (Debian's libc-bin), which this check runs"),
    _probe("cublas", "cublas", f"{REINSTALL} the cuBLAS that torch links"),
    _probe("vllm-op", "vllm_op", f"{REINSTALL} vLLM with the torch release it was built for"),
    _probe("gpu-code", "gpu_code", f"{REINSTALL} vLLM"),
    _probe("c-extension", "c_extension", "install g++ and Python's headers (apt install g++ python3-dev)"),
    _probe(
        "triton-backend",
        "triton_backend",
        f"{REINSTALL} this device's triton wheel; it also needs g++, binutils and Python's headers",
    ),
    _probe(
        "nvcc",
        "nvcc",
        "point CUDA_HOME at a complete CUDA toolkit (nvcc, headers, lib64, a libcuda stub), and install g++",
    ),
    _probe(
        "triton-kernels-import",
        "kernels_import",
        f"remove any stray top-level triton_kernels; otherwise {REINSTALL} vLLM and its triton",
    ),
    _probe("flashinfer-sampler", "sampler", "rebuild the image, or check again on a GPU with 2 GiB free"),
    _probe(
        "mxfp4",
        "mxfp4",
        "use the triton and triton_kernels that this vLLM release pins, on a GPU with 2 GiB free",
    ),
)
