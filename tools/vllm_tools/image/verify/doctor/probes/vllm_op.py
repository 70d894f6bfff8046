"""A compiled vLLM op gives the right answer. `import vllm` proves nothing: a missing extension only warns."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.spec.findings import Finding

CHECK = "vllm-op"


def probe(context: Context) -> Iterator[Finding]:
    if context.device == "other":
        yield Finding(CHECK, "skipped", "this vLLM is built neither for CPU nor for CUDA")
    elif context.device == "cuda" and (reason := context.why_no_gpu()):
        yield Finding(CHECK, "skipped", reason)
    else:
        yield run_op(context.device)


def run_op(device: str) -> Finding:
    import torch

    import_module("vllm._custom_ops")  # Loads the extension that vLLM picks for this machine.
    if not hasattr(torch.ops._C, "silu_and_mul"):
        return not_loaded(device)
    x = torch.linspace(-4, 4, 4 * 256, device=device).reshape(4, 256)
    result = torch.zeros(4, 128, device=device)
    torch.ops._C.silu_and_mul(result, x)
    gate, up = x.chunk(2, dim=1)
    torch.testing.assert_close(result, torch.nn.functional.silu(gate) * up, rtol=1e-3, atol=1e-3)
    return Finding(CHECK, "ok", f"silu_and_mul ran on {device} and agrees with torch {torch.__version__}")


def not_loaded(device: str) -> Finding:
    import torch
    import vllm

    present = sorted(path.name for folder in vllm.__path__ for path in Path(folder).glob("_C*.so"))
    details = [f"extensions present: {', '.join(present) or 'none'}"]
    fix = "reinstall vLLM with the torch release it was built for"
    if device == "cpu":
        details.append(f"this CPU: {torch.backends.cpu.get_cpu_capability()}")
        fix = f"use an image built for this CPU (`vllm-images build --cpu-isa all`), or {fix}"
    return Finding(CHECK, "fault", "vLLM's compiled extension did not load", details, fix)
