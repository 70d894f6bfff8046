"""Start-up checks of the CPU images: instruction sets, triton-cpu, memory, the CPU quota and warm starts."""

import math
import os
from collections.abc import Iterator

from vllm_tools.common.kernels import native_isa
from vllm_tools.image.start import fast as fast_start
from vllm_tools.image.start.findings import GIB, Start, problem
from vllm_tools.image.start.system import System, switched_on
from vllm_tools.spec.findings import Finding

_DEFAULT_MEMORY_SHARE = 0.92
# The API server and the engine core, which vLLM leaves out when it sizes the worker's share.
_OTHER_PROCESSES = 1.5 * GIB


def instruction_set(start: Start) -> Iterator[Finding]:
    flags = start.system.cpu_flags()
    if start.image.arch != "x86_64" or not flags:
        return
    if "avx2" not in flags:
        yield problem(
            "This CPU has no AVX2, the least that vLLM's x86 kernels need.",
            "use another machine. In a virtual machine, pass the host's CPU type through; on an Arm host, "
            "build for linux/arm64.",
            fatal=True,
        )
        return
    needed = native_isa(" ".join(flags))
    if needed not in start.image.cpu_isa:
        yield problem(
            f"On this CPU vLLM loads its {needed} kernels, and the image has only "
            f"{', '.join(start.image.cpu_isa)}.",
            "rebuild with `vllm-images build --cpu-isa all`, or on this machine with --cpu-isa native.",
            fatal=True,
        )


def arm_bfloat16(start: Start) -> Iterator[Finding]:
    flags = start.system.cpu_flags()
    may_use_it = start.options.get("dtype", "auto") in ("auto", "bfloat16")
    if start.image.arch == "aarch64" and flags and "bf16" not in flags and may_use_it:
        yield problem(
            "This Arm CPU has no bf16 instructions, so a bfloat16 model may die with SIGILL.",
            "add --dtype float32.",
        )


def triton_cpu(start: Start) -> Iterator[Finding]:
    added_later = os.path.isdir(f"{start.site}/triton/backends/cpu")
    if start.image.arch != "x86_64" or start.image.triton_cpu or added_later:
        return
    required = start.image.triton_cpu_required
    loss = (
        f"vLLM {start.image.release} does not start on x86 without it"
        if required
        else "vLLM falls back to its V1 model runner, and models and features that exist only as "
        "Triton kernels do not run"
    )
    yield problem(
        f"This image has no triton-cpu: {loss}.",
        f"rebuild with `vllm-images build --sources upstream`, or put {start.image.triton_cpu_url} "
        "in a folder and rebuild with --wheelhouse FOLDER.",
        fatal=required,
    )


def memory(start: Start) -> Iterator[Finding]:
    total, available = start.system.memory()
    if not total:
        return
    variable = start.environ.get("VLLM_CPU_KVCACHE_SPACE", "")
    explicit = int(variable) * GIB if variable.isdigit() else start.options.number("kv-cache-memory-bytes", 0)
    share = start.options.number("gpu-memory-utilization", _DEFAULT_MEMORY_SHARE)
    if explicit:
        if explicit + _OTHER_PROCESSES > available:
            setting = "VLLM_CPU_KVCACHE_SPACE" if variable.isdigit() else "--kv-cache-memory-bytes"
            yield problem(
                f"A KV cache of {explicit / GIB:.1f} GiB does not fit beside vLLM in the "
                f"{available / GIB:.1f} GiB of memory that this container can use.",
                f"lower {setting}, or {start.advice('memory-limit')}.",
                fatal=explicit >= total,
            )
    elif share * total + _OTHER_PROCESSES > available:
        size = max(1, available // 4 // GIB)
        yield problem(
            f"vLLM will claim {share:.0%} of {total / GIB:.1f} GiB for the model and the KV cache. With its "
            f"other processes that is unlikely to fit in the {available / GIB:.1f} GiB available.",
            f"size the KV cache yourself, for example --kv-cache-memory-bytes {size}G.",
        )


def cpu_quota(start: Start) -> Iterator[Finding]:
    quota, cores = start.system.cpu_quota(), start.system.cores()
    if quota is None or quota >= len(cores):
        return
    count = max(1, math.floor(quota))
    # Like vLLM's own binding, this leaves one core to the API server and the scheduler.
    fitting = f"OMP_NUM_THREADS={max(1, count - 1)}"
    binding = start.environ.get("VLLM_CPU_OMP_THREADS_BIND", "auto")
    threads = start.environ.get("OMP_NUM_THREADS", "")
    if binding == "auto":
        unbound = f"set VLLM_CPU_OMP_THREADS_BIND=nobind and {fitting}"
        yield problem(
            f"The CPU quota is {quota:g} of {len(cores)} visible cores. vLLM starts its threads by the visible "
            "cores, so they will be throttled.",
            start.advice("whole-cores", cores=",".join(map(str, cores[:count])), unbound=unbound) + ".",
        )
    elif binding == "nobind" and threads.isdecimal() and int(threads) > math.ceil(quota):
        yield problem(
            f"The CPU quota is {quota:g} cores, so the {threads} threads of OMP_NUM_THREADS will be throttled.",
            f"set {fitting}, or {start.advice('cpu-limit')}.",
        )


def _cannot_load(site: str) -> bool:
    """Whether vLLM calls a method on a saved model that torch's class for it lacks."""
    caller, callee = (
        System(site).read(name)
        for name in ("/vllm/compilation/decorators.py", "/torch/_dynamo/aot_compile_types.py")
    )
    return "compiled_fn.finalize_loading(" in caller and "finalize_loading" not in callee


def warm_start(start: Start) -> Iterator[Finding]:
    compiled_before = os.path.isdir(
        f"{start.environ.get('VLLM_CACHE_ROOT')}/torch_compile_cache/torch_aot_compile"
    )
    chosen = "enforce-eager" in start.options or "VLLM_USE_AOT_COMPILE" in start.environ
    chosen = chosen or switched_on(start.environ.get(fast_start.VARIABLE, ""))
    if compiled_before and not chosen and _cannot_load(start.site):
        yield problem(
            "On CPUs, vLLM cannot load the compiled model that it saved, and repeats most of that work at each start.",
            f"set {fast_start.VARIABLE}=1, which loads it. VLLM_USE_AOT_COMPILE=0 avoids a part of that work.",
        )
