"""The modules that `--gpu` compiled are the ones that FlashInfer asks for, and give the right results."""

import os

import pytest

os.environ["FLASHINFER_DISABLE_JIT"] = "1"

import flashinfer
import torch

from vllm_tools.common.gpu.flashinfer import modules
from vllm_tools.image.verify.doctor.probes import sampler

LENGTH, HEADS, KV_HEADS = 320, 16, 2


def needs(group):
    if not all(spec.is_aot for spec in group()):
        pytest.skip(f"the image has no {group.__name__} for this GPU")


def test_the_sampler_draws_from_the_right_distribution():
    assert sampler.precompiled(), "build the image with --gpu"
    print(distances := sampler.distances())
    assert max(distances.values()) < sampler.LIMIT


def test_a_wrong_distribution_would_be_noticed(monkeypatch):
    right = sampler.expected
    monkeypatch.setattr(sampler, "expected", lambda logits, k, p: right(logits, k // 2, p * 0.9))
    assert min(sampler.distances().values()) > sampler.LIMIT


def test_the_all_reduce_module_loads():
    """Running it takes several GPUs."""
    from flashinfer.comm import trtllm_mnnvl_ar

    needs(modules.all_reduce)
    assert callable(trtllm_mnnvl_ar.get_trtllm_mnnvl_comm_module().trtllm_mnnvl_allreduce_fusion)


class Request:
    """One sequence, with its keys and values in pages."""

    def __init__(self, size):
        torch.manual_seed(0)
        pages = LENGTH // modules.BLOCK_SIZE
        self.query = torch.randn(LENGTH, HEADS, size, device="cuda").bfloat16()
        self.cache = torch.randn(pages, 2, modules.BLOCK_SIZE, KV_HEADS, size, device="cuda").bfloat16()
        self.workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
        self.pages = integers(0, pages), integers(*range(pages)), integers(modules.BLOCK_SIZE)
        self.shape = HEADS, KV_HEADS, size, modules.BLOCK_SIZE
        self.scale = size**-0.5

    def assert_attends(self, result, window=-1, sinks=None):
        """`result` is for the last tokens."""
        keys, values = (
            each.flatten(0, 1).float().repeat_interleave(HEADS // KV_HEADS, 1)
            for each in self.cache.unbind(1)
        )
        scores = torch.einsum("qhd,khd->hqk", self.query.float(), keys) * self.scale
        back = torch.arange(LENGTH, device="cuda")[:, None] - torch.arange(LENGTH, device="cuda")
        scores.masked_fill_((back < 0) | (back > (window if window >= 0 else LENGTH)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(HEADS, LENGTH, 1)], 2)
        wanted = torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :LENGTH], values)[-len(result) :]
        print(error := float((result - wanted).norm() / wanted.norm()))
        assert error < 0.01


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("size", modules.DENSE_HEAD_SIZES)
def test_dense_attention(size):
    needs(modules.dense_attention)
    request = Request(size)
    prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(request.workspace, backend="fa2")
    prefill.plan(integers(0, LENGTH), *request.pages, *request.shape, causal=True, q_data_type=torch.bfloat16)
    request.assert_attends(prefill.run(request.query, request.cache))
    decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        request.workspace, use_tensor_cores=True, backend="fa2"
    )
    decode.plan(*request.pages, *request.shape, q_data_type=torch.bfloat16)
    request.assert_attends(decode.run(request.query[-1:], request.cache))


@pytest.mark.parametrize("window", [-1, modules.GPT_OSS_WINDOW - 1])
def test_gpt_oss_attention(window):
    needs(modules.gpt_oss_attention)
    size = modules.GPT_OSS_HEAD_SIZE
    request, sinks = Request(size), 4 + torch.randn(HEADS, device="cuda")
    prefill = flashinfer.BatchAttentionWithAttentionSinkWrapper(
        request.workspace, backend="fa2", head_dim_qk=size, head_dim_vo=size, window_left=window
    )
    prefill.plan(
        integers(0, LENGTH),
        *request.pages,
        *request.shape,
        causal=True,
        window_left=window,
        q_data_type=torch.bfloat16,
    )
    request.assert_attends(prefill.run(request.query, request.cache, sinks, request.scale), window, sinks)
    decoded = flashinfer.decode.xqa_batch_decode_with_kv_cache(
        request.query[-1:],
        request.cache,
        request.workspace.zero_(),
        request.pages[1][None],
        integers(LENGTH),
        LENGTH,
        bmm1_scale=request.scale,
        window_left=window,
        sinks=sinks,
    )
    request.assert_attends(decoded, window, sinks)
