"""Which packages no installer in an image may replace, remove or add, and why.

The launcher imports this on every start, so it uses only the standard library.
"""

import re

from vllm_tools.spec.facts import Facts, normalise

# A comma-separated list of names or globs, or `all`. Only the installers read it.
SWITCH = "UNPROTECT"

GENERIC_TRITON = "the generic wheel has no CPU backend, and takes the name of triton-cpu"

# The variants of vLLM and Triton install the same folders under other distribution names.
_VLLM = r"vllm(-(cpu|tpu|rocm|xpu)(-.*)?)?"
_TORCH = r"torch(vision|audio|codec)?"
_TRITON = r"(pytorch-)?triton(-(cpu|nightly|rocm|xpu|windows))?"
# Model Optimizer is an application, and holds no CUDA library.
_NVIDIA = r"nvidia-(?!modelopt).*|cuda-(toolkit|bindings|python)"


def reason(name: str, facts: Facts) -> str | None:
    """Why the distribution is protected, whether or not it is installed. None for an ordinary package."""
    name = normalise(name)
    if name in facts.left_out:
        return facts.left_out[name]
    if re.fullmatch(_VLLM, name):
        return "the image was built and checked for this build of vLLM"
    if re.fullmatch(_TORCH, name):
        return "vLLM's kernels are compiled against this build of the torch family"
    if is_triton(name):
        return GENERIC_TRITON if facts.device == "cpu" else "torch and vLLM's kernels need this Triton"
    # Monitoring tools import nvidia-ml-py, and nothing in a CPU image does.
    if is_nvidia(name) and (facts.device, name) != ("cpu", "nvidia-ml-py"):
        if facts.device == "cpu":
            return "a CPU image needs only those of NVIDIA's wheels that its torch loads"
        return "NVIDIA's wheels must match torch's CUDA version, and other versions overwrite their files"
    return None


def is_protected(name: str, facts: Facts) -> bool:
    return reason(name, facts) is not None


def is_skipped(name: str, facts: Facts, installed: bool) -> bool:
    """Whether the image does without the published package, even where another package requires it."""
    if facts.device == "cpu" and is_triton(name):
        return True
    unused = facts.device == "cpu" and is_nvidia(name) and is_protected(name, facts)
    return not installed and (unused or name in facts.left_out)


def is_triton(name: str) -> bool:
    return bool(re.fullmatch(_TRITON, name))


def is_nvidia(name: str) -> bool:
    return bool(re.fullmatch(_NVIDIA, name))
