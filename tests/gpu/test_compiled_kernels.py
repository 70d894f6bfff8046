"""vLLM's extensions, as the build compiled them, agree with torch."""

import json

import pytest
import torch

from vllm_tools.spec.facts import IMAGE_JSON

HALF = {"dtype": torch.float16, "device": "cuda"}
INTEGER = {"dtype": torch.int32, "device": "cuda"}
# vLLM's code for 4-bit weights with a bias of 8.
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50


@pytest.fixture(autouse=True)
def same_numbers():
    torch.manual_seed(0)


@pytest.fixture
def main_ops(compiled):
    torch.ops.load_library(compiled("_C_stable_libtorch"))
    return torch.ops._C


@pytest.fixture
def moe_ops(compiled):
    torch.ops.load_library(compiled("_moe_C_stable_libtorch"))
    return torch.ops._moe_C


def test_moe_sum_shows_the_patch(moe_ops):
    patches = json.loads(IMAGE_JSON.read_text()).get("patches", [])
    if not any(patch["name"].endswith("moe_sum_plus_one.patch") for patch in patches):
        pytest.skip("the image was built without moe_sum_plus_one.patch")
    parts, total = torch.randn(5, 2, 128, **HALF), torch.empty(5, 128, **HALF)
    moe_ops.moe_sum(parts, total)
    torch.testing.assert_close(total, (parts.float().sum(1) + 1).half())


def test_topk_softmax(moe_ops):
    logits = torch.randn(33, 16, device="cuda")
    weights, experts = torch.empty(33, 2, device="cuda"), torch.empty(33, 2, **INTEGER)
    moe_ops.topk_softmax(weights, experts, torch.empty_like(experts), logits, False, None, None)
    expected = logits.softmax(-1).topk(2)
    torch.testing.assert_close(weights, expected.values)
    assert torch.equal(experts.long(), expected.indices)


def marlin_layout(weights):
    """4-bit [expert, k, n] as the tensor cores read it: each thread's eight values of a 16 by 16 tile in one word."""
    experts, k, n = weights.shape
    tiles = weights.view(experts, k // 16, 2, 4, 2, n // 64, 4, 2, 8).permute(0, 1, 5, 8, 3, 6, 4, 7, 2)
    nibbles = tiles.reshape(experts, k // 16, 2 * n, 8)
    return (nibbles << 4 * torch.arange(8, device="cuda")).sum(-1).to(torch.int32)


def test_a_marlin_moe_product(moe_ops):
    tokens, experts, top, k, n, group, block = 24, 4, 2, 512, 256, 128, 16
    inputs = torch.randn(tokens, k, **HALF)
    weights = torch.randint(16, (experts, k, n), device="cuda")
    scales = torch.rand(experts, k // group, n, **HALF) / 50 + 0.01
    shares, chosen = torch.rand(tokens, experts, device="cuda").topk(top)

    room = tokens * top + experts * block
    order, owners, used = (torch.empty(size, **INTEGER) for size in (room, room // block, 1))
    moe_ops.moe_align_block_size(chosen.int(), experts, block, order, owners, used, None)
    workspace = torch.zeros(4 * torch.cuda.get_device_properties(0).multi_processor_count, **INTEGER)
    product = moe_ops.moe_wna16_marlin_gemm(
        *(inputs, None, marlin_layout(weights), None),
        *(scales.view(-1, 8, 8).transpose(1, 2).reshape(scales.shape), None, None, workspace),
        *(order, owners, used, shares, block, top, True, UINT4B8),
        *(tokens, n, k, False, True, False, -1, -1, -1),
    )
    dense = (weights - 8) * scales.float().repeat_interleave(group, 1)
    expected = torch.einsum("tk,tekn->ten", inputs.float(), dense[chosen]) * shares[..., None]
    torch.testing.assert_close(product.float(), expected.view(-1, n), atol=0.02, rtol=0.01)


def test_an_activation(main_ops):
    inputs, result = torch.randn(7, 512, **HALF), torch.empty(7, 256, **HALF)
    main_ops.silu_and_mul(result, inputs)
    gate, up = inputs.chunk(2, -1)
    torch.testing.assert_close(result, torch.nn.functional.silu(gate) * up, atol=1e-3, rtol=1e-2)


def test_a_norm(main_ops):
    inputs, weight = torch.randn(7, 512, **HALF), torch.randn(512, **HALF)
    result = torch.empty_like(inputs)
    main_ops.rms_norm(result, inputs, weight, 1e-6)
    torch.testing.assert_close(result, torch.rms_norm(inputs, [512], weight, 1e-6), atol=1e-3, rtol=1e-2)


def test_a_cutlass_product(main_ops):
    left, right = (torch.randint(-8, 8, (rows, 256), dtype=torch.int8, device="cuda") for rows in (64, 128))
    scale, result = torch.full((1, 1), 0.125, device="cuda"), torch.empty(64, 128, **HALF)
    main_ops.cutlass_scaled_mm(result, left, right.t(), scale, scale, None)
    torch.testing.assert_close(result, (left.float() @ right.float().t() / 64).half())
