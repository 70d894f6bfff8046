"""The FlashInfer modules that vLLM loads by default for a dense bfloat16 model and for gpt-oss, on each GPU.

Run as a module, it compiles them into a folder for FLASHINFER_CUDA_ARCH_LIST, which FlashInfer reads
once, on import. Its TensorRT-LLM attention and MoE modules are not here, because their headers are not on PyPI.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vllm_tools.spec.gpus import Target, gpu_named

Group = Callable[[], Iterator[Any]]

DENSE_HEAD_SIZES = (64, 128)
GPT_OSS_HEAD_SIZE, GPT_OSS_HEADS_PER_GROUP, GPT_OSS_WINDOW = 64, 8, 128
BLOCK_SIZE = 16


def sampler() -> Iterator[Any]:
    from flashinfer.jit.sampling import gen_sampling_module

    yield gen_sampling_module()


def all_reduce() -> Iterator[Any]:
    """For tensor parallelism. vLLM's fallback for machines with no NVSwitch would triple the build's time."""
    from flashinfer.jit.comm import gen_trtllm_mnnvl_comm_module

    yield gen_trtllm_mnnvl_comm_module()


def dense_attention() -> Iterator[Any]:
    """For prefill and decode, when the TensorRT-LLM kernels cannot be downloaded."""
    import torch
    from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module

    types = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32)
    for size in DENSE_HEAD_SIZES:
        # No position encoding, window, soft cap or float16 reduction.
        yield _gen_batch_prefill_primary_module("fa2", *types, size, size, 0, False, False, False)


def gpt_oss_attention() -> Iterator[Any]:
    """Prefill with sinks and XQA decode, for the layers with a sliding window and for those without."""
    import torch
    from flashinfer import BatchAttentionWithAttentionSinkWrapper
    from flashinfer.jit import gen_customize_batch_prefill_module
    from flashinfer.jit.xqa import gen_xqa_module

    bf16, size = torch.bfloat16, GPT_OSS_HEAD_SIZE
    for window in (-1, GPT_OSS_WINDOW):
        # FlashInfer's public generator gives the module another name than the one that this wrapper looks for.
        backend, arguments, options = BatchAttentionWithAttentionSinkWrapper._sink_jit_args(
            None, "fa2", bf16, bf16, size, size, window
        )
        yield gen_customize_batch_prefill_module(backend, *arguments, **options)
        yield gen_xqa_module(bf16, bf16, BLOCK_SIZE, size, GPT_OSS_HEADS_PER_GROUP, window >= 0, bf16)


# Besides the sampler, by the major compute capability. Elsewhere vLLM uses its own kernels, or Triton's.
GROUPS: dict[int, tuple[Group, ...]] = {
    9: (all_reduce,),
    10: (all_reduce, dense_attention),
    12: (gpt_oss_attention,),
}


def specs_for(target: Target) -> list[Any]:
    specs = list(sampler())
    for group in GROUPS.get(target.major, ()):
        try:
            specs += list(group())
        except (ImportError, AttributeError) as error:
            print(f"note: this FlashInfer has no {group.__name__.replace('_', ' ')} to precompile ({error})")
    return specs


def compile_into(specs: list[Any], folder: Path) -> None:
    from flashinfer.jit import build_jit_specs

    build_jit_specs(specs, verbose=False, skip_prebuilt=False)
    for spec in specs:
        (folder / spec.name).mkdir(parents=True)
        shutil.copyfile(spec.jit_library_path, folder / spec.name / spec.jit_library_path.name)


def main(folder: str, which: str) -> None:
    target = os.environ["FLASHINFER_CUDA_ARCH_LIST"]
    specs = list(sampler()) if which == "sampler" else specs_for(gpu_named(target))
    print(f"compiling for {target}: {', '.join(spec.name[:40] for spec in specs)}", flush=True)
    compile_into(specs, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
