"""`matmul_ogs` multiplies mxfp4 weights correctly on this GPU, at gpt-oss-20b's shapes."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes import kernels_import
from vllm_tools.spec.findings import Finding

CHECK = "mxfp4"
LIMIT = 0.01
TOKENS = 256


def probe(context: Context) -> Iterator[Finding]:
    if reason := why_not(context):
        yield Finding(CHECK, "skipped", reason)
        return
    import torch
    import triton

    from vllm_tools.image.verify.doctor.probes.mxfp4_cases import CASES, relative_error

    errors = {name: relative_error(case(TOKENS)) for name, case in CASES.items()}
    yield judge(
        errors, f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    )


def why_not(context: Context) -> str | None:
    if context.device != "cuda":
        return "mxfp4 kernels concern CUDA images only"
    if reason := context.why_no_gpu() or context.why_no_loading():
        return reason
    import torch

    # Hopper and data-centre Blackwell. Elsewhere vLLM prefers other kernels for mxfp4.
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        return f"vLLM does not choose matmul_ogs on this GPU ({torch.cuda.get_device_name()})"
    if not kernels_import.load():
        return "there is no triton_kernels"
    if not find_spec("triton_kernels.routing"):
        return "the check is written for the interface of triton_kernels 3.5, and this is another"
    return None


def judge(errors: Mapping[str, float], setting: str) -> Finding:
    details = [*(f"{name}: relative error {error:.4f}" for name, error in errors.items()), setting]
    if all(error < LIMIT for error in errors.values()):  # Written so that NaN fails.
        return Finding(CHECK, "ok", f"matmul_ogs is within {LIMIT:.0%} of the dequantised product", details)
    fix = "use the triton and triton_kernels that this vLLM release pins; until then, serve no mxfp4 model"
    return Finding(CHECK, "fault", f"matmul_ogs is off by more than {LIMIT:.0%}", details, fix)
