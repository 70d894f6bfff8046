"""Gives the two kernels that route an mxfp4 model's tokens a few variants, so that `warm` can compile them all.

triton_kernels declares a stride as a constant, and it grows with every 32 tokens of a batch. So a server pauses
to compile hundreds of times. As an ordinary argument, the stride gives the same addresses.
"""

import sys
from functools import wraps
from importlib import import_module
from typing import Any

from vllm_tools.image.start.fast import note

_STRIDES = {"_topk_forward": "stride_rn", "_sum_bitmatrix_rows": "stride_bn"}
LOSS = "an mxfp4 model may compile kernels for each size of batch"


def share_kernels() -> None:
    kernel = import_module("triton.runtime.jit").JITFunction
    plain = kernel.__init__

    @wraps(plain)  # triton_kernels reads the signature.
    def define(self: Any, function: Any, *arguments: Any, **options: Any) -> None:
        stride = "triton_kernels." in (function.__module__ or "") and _STRIDES.get(function.__name__)
        if stride and not function.__annotations__.pop(stride, None):
            note(f"{function.__name__} has no constant {stride}, so {LOSS}.")
        plain(self, function, *arguments, **options)

    kernel.__init__ = define
    if "triton_kernels.tensor" in sys.modules:
        note(f"triton_kernels was imported too early, so {LOSS}.")
