"""NVIDIA's GPU architectures, their common names, and the drivers that run each CUDA version.

The launcher imports this on every start, so it stays clear of `packaging` and `dataclasses`.
"""

import re
from typing import NamedTuple

from vllm_tools.spec.errors import ToolError

Version = tuple[int, int]


class Target(NamedTuple):
    """What code is compiled for. Suffix `a` binds it to one compute capability, and `f` to one family."""

    major: int
    minor: int
    suffix: str = ""

    def __str__(self) -> str:
        """As in TORCH_CUDA_ARCH_LIST and FLASHINFER_CUDA_ARCH_LIST."""
        return f"{self.major}.{self.minor}{self.suffix}"

    @property
    def capability(self) -> Version:
        return self.major, self.minor

    @property
    def sm(self) -> str:
        return f"sm{self.major}{self.minor}{self.suffix}"

    def runs_on(self, capability: Version) -> bool:
        """Whether a GPU of that compute capability runs machine code for this target."""
        if self.suffix == "a":
            return self.capability == capability
        return self.major == capability[0] and self.minor <= capability[1]

    def compiles_for(self, capability: Version) -> bool:
        """Whether a driver can turn PTX for this target into machine code for that compute capability."""
        return self.runs_on(capability) if self.suffix else self.capability <= capability


# The target that vLLM's and FlashInfer's kernels need on each compute capability.
GPUS = {
    Target(7, 5): ("t4", "rtx2080"),
    Target(8, 0): ("a100", "a800", "a30"),
    Target(8, 6): ("a10", "a10g", "a40", "rtxa6000", "rtx3090"),
    Target(8, 7): ("orin",),
    Target(8, 9): ("l4", "l20", "l40", "l40s", "rtx4090"),
    Target(9, 0, "a"): ("h100", "h200", "h800", "h20", "gh200"),
    Target(10, 0, "a"): ("b200", "gb200"),
    Target(10, 3, "a"): ("b300", "gb300"),
    Target(11, 0, "a"): ("thor",),
    Target(12, 0, "f"): ("rtx5080", "rtx5090", "rtxpro6000"),
    Target(12, 1, "a"): ("gb10",),
}

# GPU=all compiles a sampler for these. Together they run on every GPU above but Turing, which needs none, and Thor.
COMMON = (Target(8, 0), Target(9, 0, "a"), Target(10, 0, "f"), Target(12, 0, "f"))

# The CUDA version of the image's wheels, and the first driver branch of each version.
CUDA = (13, 0)
DRIVER_BRANCHES = {(13, 0): "R580", (13, 1): "R590", (13, 2): "R595"}


def dotted(version: Version) -> str:
    return "{}.{}".format(*version)


def cuda_of_ptx(ptx: Version) -> Version:
    """The CUDA version that a driver must support to compile this PTX. PTX 9.x came with CUDA 13.x.

    Before that, the minor versions did not keep step, so only the major version is certain.
    """
    return ptx[0] + 4, ptx[1] if ptx[0] >= 9 else 0


def driver_for(cuda: Version) -> str:
    if branch := DRIVER_BRANCHES.get(cuda):
        return f"{branch} or newer"
    return f"a release for CUDA {dotted(cuda)} or newer"


def gpu_named(text: str) -> Target:
    """`text` is a common name, or a compute capability with or without its suffix."""
    word = re.sub(r"[ _-]", "", text.lower())
    for target, names in GPUS.items():
        suffixes = ["", *["a"] * (target.major >= 9), *["f"] * (target.major >= 10)]
        spellings = (dotted(target.capability), f"sm{target.major}{target.minor}")
        if word in names or word in (spelling + suffix for spelling in spellings for suffix in suffixes):
            return target
    known = "; ".join(f"{dotted(target.capability)} ({', '.join(names)})" for target, names in GPUS.items())
    raise ToolError(
        f"unknown GPU {text!r}",
        "give all, none, a compute capability (`nvidia-smi --query-gpu=compute_cap --format=csv` shows it) "
        f"or a name: {known}",
        code="bad-option",
    )


def gpu_words(text: str) -> list[str]:
    """The values in the build argument GPU, which commas, semicolons or spaces separate."""
    return re.findall(r"(?:rtx[\s_-]*(?:pro\s*)?)?[^,;\s]+", text.lower())  # As in "RTX 4090".


def wanted_gpus(text: str) -> list[Target]:
    """The GPUs that the build argument names one by one."""
    words = set(gpu_words(text))
    if "none" in words and len(words) > 1:
        raise ToolError(
            f"the GPUs {text!r} include none", "give none alone, or leave it out", code="bad-option"
        )
    return sorted({gpu_named(word) for word in words - {"all", "none"}})
