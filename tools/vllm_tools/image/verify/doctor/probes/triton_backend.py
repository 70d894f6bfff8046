"""Triton's backend for this device compiles a kernel, and runs it where it can."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.spec.findings import Finding

CHECK = "triton-backend"
FIRST_RELEASE_THAT_NEEDS_TRITON_CPU = (0, 34)


def probe(context: Context) -> Iterator[Finding]:
    if context.device == "cuda":
        yield on_cuda(context)
    elif context.device == "cpu":
        yield on_cpu(context)
    else:
        yield Finding(CHECK, "skipped", "this vLLM is built neither for CPU nor for CUDA")


def on_cuda(context: Context) -> Finding:
    import triton

    from vllm_tools.image.verify.doctor.probes import triton_kernel

    if reason := context.why_no_gpu() or context.why_no_loading():
        size = len(triton_kernel.cubin(90))
        summary = f"Triton {triton.__version__} compiled a kernel to an sm_90 cubin of {size:,} bytes"
        return Finding(CHECK, "ok", summary, [f"not run: {reason}"])
    return run_kernel("cuda")


def on_cpu(context: Context) -> Finding:
    os.environ.setdefault("TRITON_DEFAULT_BACKEND", "cpu")
    if not find_spec("triton") or "cpu" not in import_module("triton.backends").backends:
        return without_cpu_backend(context.version, platform.machine())
    if reason := context.why_no_loading():
        return Finding(CHECK, "skipped", reason)
    return run_kernel("cpu")


def run_kernel(device: str) -> Finding:
    import triton

    from vllm_tools.image.verify.doctor.probes import triton_kernel

    triton_kernel.run(device)
    if not getattr(import_module("vllm.triton_utils"), "HAS_TRITON", True):
        raise RuntimeError("a Triton kernel ran, but vLLM has switched Triton off (HAS_TRITON is false)")
    return Finding(CHECK, "ok", f"Triton {triton.__version__} ran a kernel on {device}, and vLLM uses it")


def without_cpu_backend(version: str, machine: str) -> Finding:
    if machine != "x86_64":
        return Finding(CHECK, "skipped", f"triton-cpu is not installed; vLLM does not need it on {machine}")
    fix = (
        "install the triton-cpu wheel named in vLLM's requirements/cpu.txt: "
        "`vllm-images build --wheelhouse DIR`, or `--sources upstream`"
    )
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= FIRST_RELEASE_THAT_NEEDS_TRITON_CPU:
        return Finding(CHECK, "fault", f"vLLM {version} does not start on x86 without triton-cpu", fix=fix)
    summary = "triton-cpu is not installed: vLLM serves, without the features that need Triton kernels"
    return Finding(CHECK, "warning", summary, fix=fix)
