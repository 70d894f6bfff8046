"""The start-up check of the CUDA images: a driver that is new enough, and a GPU."""

import ctypes
import glob
from collections.abc import Iterator

from vllm_tools.launcher.findings import Finding, Start

# The CUDA major version of the image's wheels, and the first driver branch that runs it.
CUDA_MAJOR, DRIVER_BRANCH = 13, "R580"


def gpu(start: Start, library: str = "libcuda.so.1") -> Iterator[Finding]:
    if start.options.number("data-parallel-size-local", 1) == 0:
        return  # Only the API server runs here.
    pass_a_gpu = start.advice(
        "add --gpus all, which needs the NVIDIA Container Toolkit on the host.",
        "add nvidia.com/gpu: 1 to resources.limits, and runtimeClassName: nvidia if the cluster needs it.",
    )
    pass_a_gpu += " With no GPU, use the CPU image."
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        cause = "No GPU is visible: the NVIDIA driver (libcuda.so.1) is not in this container."
        yield Finding(cause, pass_a_gpu, fatal=True)
        return

    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 and version.value // 1000 < CUDA_MAJOR:
        # With this switch vLLM puts NVIDIA's forward-compatibility libraries first, later on.
        compatibility = start.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower()
        yield Finding(
            f"The NVIDIA driver is too old: it supports CUDA {version.value // 1000}."
            f"{version.value % 1000 // 10}, and this image needs CUDA {CUDA_MAJOR}.",
            f"upgrade the host's driver to {DRIVER_BRANCH} or newer.",
            fatal=compatibility not in ("1", "true"),
        )
        return

    # cuInit can take seconds, so it is asked only when no device file (/dev/dxg on WSL) answers first.
    if any(glob.glob(start.system.root + pattern) for pattern in ("/dev/nvidia[0-9]*", "/dev/dxg")):
        return
    if error := driver.cuInit(0):
        cause = f"No GPU is visible: the NVIDIA driver is here but finds no device (CUDA error {error})."
        yield Finding(cause, pass_a_gpu, fatal=True)
