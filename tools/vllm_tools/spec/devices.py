"""The devices that have a Dockerfile, and the variants of each that are locked."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import ARCHES

IMAGE_TARGETS = ("vllm-openai", "vllm-test", "vllm-dev")
WHEEL_TARGET = "vllm-wheel"
TORCH_FAMILY = ("torch", "torchaudio", "torchcodec", "torchvision")
# The default release, and the last one that starts on x86 CPUs without triton-cpu.
RELEASE = "0.36.0"
RELEASE_WITHOUT_TRITON_CPU = "0.33.0"


@dataclass(frozen=True)
class Variant:
    """One folder of a release's locks."""

    name: str
    device: str
    arches: tuple[str, ...]
    cpu_torch: bool = False
    sources: str = "pypi"
    release: str = RELEASE
    kernels: str = "prebuilt"


VARIANTS = (
    Variant("cuda", "cuda", ARCHES),
    Variant("cpu-pypi", "cpu", ("x86_64",), release=RELEASE_WITHOUT_TRITON_CPU, kernels="compiled"),
    Variant("cpu-upstream", "cpu", ARCHES, cpu_torch=True, sources="upstream"),
)

# The first two layers hold only what torch pins, so they change only when torch does.
_NVIDIA = {
    "nvidia-dnn": r"nvidia-(cudnn|cusparselt|nccl|nvshmem)-cu\d+",
    "nvidia-math": r"nvidia-(cublas|cufft|cufile|curand|cusolver|cusparse|nvjitlink|nvtx|cuda-(cupti|nvrtc|runtime))",
}


TORCH_LAYERS = (*_NVIDIA, "torch")


@dataclass(frozen=True)
class Device:
    name: str
    layers: dict[str, str]
    """The layer of each package in the runtime lock, by a pattern for its name. The first match wins."""
    size_gb: float
    """The size budget of vllm-openai, unpacked."""
    downloads_gb: float
    """What its downloaded files take in the build cache."""
    version_label: str = ""
    """What follows the + in the version of vLLM's wheel."""
    targets: tuple[str, ...] = (*IMAGE_TARGETS, WHEEL_TARGET)
    paths: tuple[str, ...] = ()
    """What its steps must leave in every image."""
    kernels: tuple[str, ...] = ("prebuilt", "compiled")
    """The values of KERNELS. `changed` compiles only the extensions that a change touches."""

    def layer_of(self, package: str) -> str:
        return next(name for name, pattern in self.layers.items() if re.fullmatch(pattern, package))

    @property
    def variants(self) -> dict[str, Variant]:
        return {variant.sources: variant for variant in VARIANTS if variant.device == self.name}


DEVICES = {
    "cpu": Device(
        "cpu",
        layers=_NVIDIA | {"torch": "torch", "triton": "triton", "dependencies": ".*"},
        size_gb=5.5,
        downloads_gb=3.6,
        version_label="cpu",
    ),
    # PyPI's torch pins its Triton. NVIDIA's compilers seldom move, FlashInfer often does, and vLLM chooses its NCCL.
    "cuda": Device(
        "cuda",
        layers=_NVIDIA
        | {
            "nvidia-dnn": r"nvidia-(cudnn|cusparselt|nvshmem)-cu\d+",
            "torch": "torch|triton",
            "nvidia-compilers": "nvidia-(?!nccl-).*",
            "gpu-kernels": "(flashinfer|humming|quack|tilelang|tokenspeed|apache-tvm)(-.*)?",
            "nccl": "nvidia-nccl-.*",
            "dependencies": ".*",
        },
        size_gb=9.6,
        downloads_gb=4.5,
        kernels=("prebuilt", "changed", "compiled"),
        paths=("/usr/local/cuda/bin/nvcc",),
    ),
}


def one_of(what: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise ToolError(f"unknown {what} {value!r}", f"choose from: {', '.join(allowed)}", code="bad-option")
    return value


def device_named(name: str) -> Device:
    return DEVICES[one_of("device", name, DEVICES)]
