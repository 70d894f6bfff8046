"""Time the doctor's mxfp4 products beside the same products with bf16 weights. Needs a Hopper GPU.

docker run --rm -i --gpus all -e PYTHONPATH=/opt/vllm-images --entrypoint python vllm-openai:cuda - \
    < benchmarks/mxfp4_speed.py
"""

from functools import partial

import torch
import triton
from triton.testing import do_bench

from vllm_tools.image.verify.doctor.probes import kernels_import


def main() -> None:
    kernels_import.load()
    from vllm_tools.image.verify.doctor.probes.mxfp4_cases import CASES, relative_error

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print("| product | tokens | relative error | mxfp4, µs | bf16, µs | bf16 / mxfp4 |")
    for name, make in CASES.items():
        for tokens in (16, 256, 4096):
            case = make(tokens)
            experts = range(len(case.weights.codes))
            bf16 = torch.stack([case.weights.dequantised(expert).T.bfloat16() for expert in experts]).mT
            calls = (partial(case.multiply, **case.weights.for_kernel()), partial(case.multiply, w=bf16))
            small, full = (microseconds(call) for call in calls)
            error = relative_error(case)
            print(f"| {name} | {tokens} | {error:.4f} | {small:.0f} | {full:.0f} | {full / small:.2f} |")


def microseconds(call: "partial[torch.Tensor]") -> float:
    """Replayed from a CUDA graph as vLLM does, so Python's overhead is left out; the L2 cache starts cold."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return 1000 * float(do_bench(graph.replay, return_mode="median"))


if __name__ == "__main__":
    main()
