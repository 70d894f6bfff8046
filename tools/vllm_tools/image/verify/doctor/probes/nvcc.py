"""nvcc compiles and links the way FlashInfer and DeepGEMM call it."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes.compiler import compile_with
from vllm_tools.spec.findings import Finding

CHECK = "nvcc"

SOURCE = """
#include <cuda.h>
__global__ void count(int *x) { x[threadIdx.x] = threadIdx.x; }
extern "C" int start() { return cuInit(0); }
"""


def probe(context: Context) -> Iterator[Finding]:
    if context.device != "cuda":
        yield Finding(CHECK, "skipped", "nvcc concerns CUDA images only")
        return
    home = cuda_home()
    nvcc = home / "bin" / "nvcc"
    if not nvcc.exists():
        summary = f"there is no {nvcc}: vLLM switches off DeepGEMM, and FlashInfer cannot compile"
        yield Finding(CHECK, "warning", summary, fix="install a CUDA toolkit and point CUDA_HOME at it")
        return
    source, compiled = context.path("kernel.cu"), context.path("kernel.o")
    source.write_text(SOURCE)
    compile_with(nvcc, "-arch=sm_90", "-Xcompiler=-fPIC", "-c", source, "-o", compiled)
    libraries = (f"-L{home}/lib64", f"-L{home}/lib64/stubs", "-lcudart", "-lcuda")
    compile_with("c++", "-shared", compiled, *libraries, "-o", context.path("kernel.so"))
    if not shutil.which("ninja"):
        summary = "ninja is not on PATH, so FlashInfer cannot compile"
        yield Finding(CHECK, "warning", summary, fix="install the ninja wheel, and put it on PATH")
        return
    release = re.findall(r"release ([\d.]+)", compile_with(nvcc, "--version"))[0]
    yield Finding(CHECK, "ok", f"nvcc {release} in {home} compiled and linked a kernel for sm_90")


def cuda_home() -> Path:
    """The search order of vLLM, FlashInfer, DeepGEMM and torch alike."""
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(named)
    return Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parents[1]
