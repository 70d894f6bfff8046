"""FlashInfer's modules that `--gpu` compiles into an image: one folder for each target, below HOME."""

import os

from vllm_tools.spec.gpus import COMMON, GPUS, Target

HOME = "/opt/vllm-images/flashinfer"


def used_on(capability: tuple[int, int]) -> bool:
    """vLLM does not use FlashInfer on older GPUs."""
    return capability >= (8, 0)


def folder(target: Target) -> str:
    return f"{HOME}/{target.sm}"


def built_for(root: str = "") -> list[Target]:
    return [target for target in sorted({*GPUS, *COMMON}) if os.path.isdir(root + folder(target))]
