"""FlashInfer's precompiled sampler draws tokens from the right distribution, in each way that vLLM calls it."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.spec.findings import Finding

CHECK = "flashinfer-sampler"
DRAWS, TOKENS, TOP_K, TOP_P = 50_000, 1_000, 20, 0.8
# Chance alone gives about 0.005 with these numbers.
LIMIT = 0.02


def probe(context: Context) -> Iterator[Finding]:
    if context.device != "cuda":
        yield Finding(CHECK, "skipped", "FlashInfer concerns CUDA images only")
    elif reason := context.why_no_gpu():
        yield Finding(CHECK, "skipped", reason)
    elif not (find_spec("flashinfer_jit_cache") and (path := precompiled())):
        yield Finding(
            CHECK, "skipped", "no sampler is precompiled for this GPU, so the first start compiles one"
        )
    else:
        yield judge(distances(), path)


def precompiled() -> str | None:
    from flashinfer.jit.sampling import gen_sampling_module

    spec = gen_sampling_module()
    return str(spec.aot_path) if spec.is_aot else None


def judge(found: dict[str, float], path: str) -> Finding:
    details = [f"{name}: total variation distance {distance:.4f}" for name, distance in found.items()]
    if all(distance < LIMIT for distance in found.values()):
        return Finding(CHECK, "ok", f"{path} agrees with torch", details)
    fix = "rebuild the image, or set VLLM_USE_FLASHINFER_SAMPLER=0"
    return Finding(CHECK, "fault", f"{path} draws from the wrong distribution", details, fix)


def expected(logits: Any, top_k: int, top_p: float) -> Any:
    """The `top_k` likeliest tokens, cut down to the fewest that make up `top_p` of their probability."""
    values, tokens = logits.double().topk(top_k)
    kept = values.softmax(0)
    kept = kept * (kept.cumsum(0) - kept < top_p)
    return kept.new_zeros(len(logits)).scatter(0, tokens, kept / kept.sum())


def distances() -> dict[str, float]:
    import torch
    from flashinfer import sampling

    torch.manual_seed(0)
    row = 3 * torch.randn(TOKENS).cuda()
    logits = row.repeat(DRAWS, 1)
    k, p = torch.full((DRAWS,), TOP_K, device="cuda").int(), torch.full((DRAWS,), TOP_P, device="cuda")
    cases = {
        "top-p": (sampling.top_p_sampling_from_probs(logits.softmax(1), p), TOKENS, TOP_P),
        "top-k": (sampling.top_k_sampling_from_probs(logits.softmax(1), k), TOP_K, 1.0),
        "top-k and top-p": (sampling.top_k_top_p_sampling_from_logits(logits, k, p), TOP_K, TOP_P),
    }
    return {
        name: float((drawn.bincount(minlength=TOKENS) / DRAWS - expected(row, top_k, top_p)).abs().sum() / 2)
        for name, (drawn, top_k, top_p) in cases.items()
    }
