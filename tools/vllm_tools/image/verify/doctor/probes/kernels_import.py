"""The `triton_kernels` that vLLM would pick imports."""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.spec.findings import Finding

CHECK = "triton-kernels-import"

# What every generation of the package has, besides its matmul module.
SUBMODULES = ("numerics", "swiglu", "tensor", "tensor_details.layout", "topk")


def probe(context: Context) -> Iterator[Finding]:
    if context.device != "cuda":
        yield Finding(CHECK, "skipped", "triton_kernels concerns CUDA images only")
    elif not (package := load()):
        summary = "there is no triton_kernels, so mxfp4 models such as gpt-oss take a slower path"
        yield Finding(CHECK, "warning", summary, fix="install a CUDA wheel of vLLM that vendors it")
    else:
        matmul = "matmul" if find_spec("triton_kernels.matmul") else "matmul_ogs"
        for name in (matmul, *SUBMODULES):
            import_module(f"triton_kernels.{name}")
        yield Finding(CHECK, "ok", f"{matmul} and its neighbours import from {package.__path__[0]}")


def load() -> ModuleType | None:
    """Import the package as vLLM does: a top-level one, or else the vendored copy under that name."""
    if find_spec("triton_kernels"):
        return import_module("triton_kernels")
    if not (find_spec("vllm.third_party") and find_spec("vllm.third_party.triton_kernels")):
        return None
    sys.modules["triton_kernels"] = import_module("vllm.third_party.triton_kernels")
    return sys.modules["triton_kernels"]
