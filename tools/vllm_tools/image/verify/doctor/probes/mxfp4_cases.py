"""Products with random mxfp4 weights, each beside a float32 reference that shares no code with the kernels.

Importing this needs torch, and `triton_kernels` under that name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from triton_kernels.matmul_ogs import PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details.opt_flags import update_opt_flags_constraints
from triton_kernels.routing import routing
from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout

# gpt-oss-20b: hidden and intermediate size, experts, and experts per token.
WIDTH, EXPERTS, ACTIVE = 2880, 32, 4

GROUP = 32  # Weights that share one scale.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Weights:
    """Stored as in a checkpoint: two 4-bit codes a byte, and one power of two per group."""

    def __init__(self, experts: int, outputs: int) -> None:
        random = partial(torch.randint, dtype=torch.uint8, device="cuda")
        self.codes = random(0, 256, (experts, outputs, WIDTH // 2))
        self.scales = random(118, 123, (experts, outputs, WIDTH // GROUP))

    def dequantised(self, expert: int) -> torch.Tensor:
        """One expert's float32 matrix, inputs by outputs."""
        values = torch.tensor([*E2M1, *(-value for value in E2M1)], device="cuda")
        codes = self.codes[expert].int()
        unscaled = values[torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)]
        scales = torch.exp2(self.scales[expert].float() - 127)
        return (unscaled * scales.repeat_interleave(GROUP, dim=-1)).T

    def for_kernel(self) -> dict[str, Any]:
        """Arguments for matmul_ogs, with the layouts and constraints that vLLM chooses for this GPU."""
        scales = self.scales
        if torch.cuda.get_device_capability()[0] == 9:
            update_opt_flags_constraints({"split_k": 1})
            scales = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4))
        else:
            update_opt_flags_constraints({"is_persistent": True, "epilogue_subtile": 1})
        kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        codes = convert_layout(wrap_torch_tensor(self.codes.mT, dtype=FP4), kind, **options)
        kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        scales = convert_layout(wrap_torch_tensor(scales.mT), kind, **options)
        return {"w": codes, "precision_config": PrecisionConfig(weight_scale=scales)}


class Case(NamedTuple):
    weights: Weights
    multiply: Callable[..., torch.Tensor]  # matmul_ogs with everything but the weights.
    expected: torch.Tensor


def relative_error(case: Case) -> float:
    result = case.multiply(**case.weights.for_kernel()).float()
    return float((result - case.expected).norm() / case.expected.norm())


def activations(rows: int) -> torch.Tensor:
    torch.manual_seed(0)
    return torch.randn(rows, WIDTH, dtype=torch.bfloat16, device="cuda")


def route(tokens: int) -> tuple[Any, Any, Any, torch.Tensor, torch.Tensor]:
    """The kernels' routing of random logits, then the reference's experts and their shares."""
    logits = torch.randn(tokens, EXPERTS, device="cuda")
    best, chosen = logits.topk(ACTIVE)
    data, gather, scatter = routing(logits, ACTIVE)
    return data, gather, scatter, chosen, best.softmax(dim=-1)


def dense(tokens: int) -> Case:
    x, weights = activations(tokens), Weights(1, 2 * WIDTH)
    return Case(weights, partial(matmul_ogs, x, bias=None), x.float() @ weights.dequantised(0))


def routed_up(tokens: int) -> Case:
    """An expert layer's first product: tokens are gathered, and come out sorted by expert."""
    x, weights = activations(tokens), Weights(EXPERTS, 2 * WIDTH)
    data, gather, _, chosen, _ = route(tokens)
    parts = [x[(chosen == e).any(dim=1)].float() @ weights.dequantised(e) for e in range(EXPERTS)]
    multiply = partial(matmul_ogs, x, bias=None, routing_data=data, gather_indx=gather)
    return Case(weights, multiply, torch.cat(parts))


def routed_down(tokens: int) -> Case:
    """Its second product: rows sorted by expert are weighted and summed back into their tokens."""
    x, weights = activations(tokens * ACTIVE), Weights(EXPERTS, WIDTH)
    data, _, scatter, chosen, shares = route(tokens)
    expected = torch.zeros(tokens, WIDTH, device="cuda")
    rows = x.float().split(chosen.flatten().bincount(minlength=EXPERTS).tolist())
    for expert in range(EXPERTS):
        token, slot = torch.where(chosen == expert)
        expected[token] += shares[token, slot, None] * (rows[expert] @ weights.dequantised(expert))
    multiply = partial(
        matmul_ogs, x, bias=None, routing_data=data, scatter_indx=scatter, gammas=data.gate_scal
    )
    return Case(weights, multiply, expected)


CASES = {"dense": dense, "routed, gate and up": routed_up, "routed, down": routed_down}
