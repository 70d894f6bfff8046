"""Keeps vLLM from asking NVIDIA's download host on a GPU that needs nothing from it.

vLLM asks before it allows FlashInfer's XQA or TensorRT-LLM attention, and waits 5 s if a firewall drops the request.
Only data-centre Blackwell downloads those kernels. Any other GPU gets the answer that it would get with a network.
"""

import sys
from importlib import import_module

_DOWNLOADING_FAMILY = 100


def spare() -> None:
    try:
        module = import_module("vllm.utils.flashinfer")
        ask, is_family = module.has_nvidia_artifactory, module.current_platform.is_device_capability_family
    except (ImportError, AttributeError) as error:
        message = f"this vLLM is laid out differently ({error}), so it may wait for NVIDIA's download host."
        print(f"vllm-images: note: {message}", file=sys.stderr)
    else:
        vars(module)["has_nvidia_artifactory"] = lambda: not is_family(_DOWNLOADING_FAMILY) or ask()
