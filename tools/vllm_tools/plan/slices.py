"""Decides which layer each pin goes into, and which host it comes from."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vllm_tools.build.network import public_url
from vllm_tools.plan.choices import Choices
from vllm_tools.plan.pins import Pin, read_lock

# The first match wins. The order of layers is the Dockerfiles'. The first two hold only what torch pins, so they
# change only when torch does. FlashInfer moves with nearly every vLLM release, and NVIDIA's compilers seldom do.
LAYERS = {
    "nvidia-dnn": r"nvidia-(cudnn|cusparselt|nccl|nvshmem)-cu\d+",
    "nvidia-math": r"nvidia-(cublas|cufft|cufile|curand|cusolver|cusparse|nvjitlink|nvtx|cuda-(cupti|nvrtc|runtime))",
    "torch": r"torch",
    "triton": r"triton",
    "nvidia-compilers": r"nvidia-.*",
    "gpu-kernels": r"(flashinfer|humming|quack|tilelang|tokenspeed|apache-tvm)(-.*)?",
    "dependencies": r".*",
}


def _layer(pin: Pin, device: str) -> str:
    layer = next(name for name, pattern in LAYERS.items() if re.fullmatch(pattern, pin.name))
    # PyPI's torch pins its Triton, so on CUDA the two change together.
    if pin.origin == "index" or (layer, device) == ("triton", "cuda"):
        return "torch"
    return "dependencies" if layer in ("nvidia-compilers", "gpu-kernels") and device == "cpu" else layer


def triton_cpu_url(release: Mapping[str, Any], hosts: Mapping[str, str]) -> str:
    url: str = release["triton_cpu"]["url"]
    mirror = public_url("GITHUB_MIRROR", hosts.get("GITHUB_MIRROR", ""))
    return mirror + urlsplit(url).path if mirror else url


def _runtime_pins(choices: Choices, hosts: Mapping[str, str]) -> dict[str, Pin]:
    pins = read_lock(choices.lock_folder / "runtime.txt", choices.arch)
    for name, pin in pins.items():
        if pin.version.endswith("+cpu"):
            pins[name] = replace(pin, origin="index", url=public_url("TORCH_INDEX", hosts["TORCH_INDEX"]))
    if choices.triton_cpu:
        wheel = choices.release["triton_cpu"]
        url = triton_cpu_url(choices.release, hosts)
        pins["triton"] = Pin(
            "triton", wheel["version"], (wheel["sha256"],) if wheel["sha256"] else (), "url", url
        )
    return pins


def optional_pins(choices: Choices) -> dict[str, Pin]:
    """All that the test, dev and extra locks add to the runtime environment."""
    pins: dict[str, Pin] = {}
    for path in sorted(choices.lock_folder.glob("*.txt")):
        if path.name != "runtime.txt":
            pins |= read_lock(path, choices.arch)
    return pins


def runtime_slices(choices: Choices, hosts: Mapping[str, str]) -> dict[str, list[Pin]]:
    runtime = _runtime_pins(choices, hosts)
    slices: dict[str, list[Pin]] = {name: [] for name in LAYERS}
    for name, pin in runtime.items():
        slices[_layer(pin, choices.device)].append(choices.wheelhouse.get(name, pin))
    extras: dict[str, Pin] = {}
    for extra in choices.extras:
        extras |= read_lock(choices.lock_folder / f"extra-{extra}.txt", choices.arch)
    slices["extras"] = [extras[name] for name in sorted(extras) if name not in choices.wheelhouse]
    # A wheel is always installed in vllm-openai, even if only an extra or the tests lock its package.
    slices["wheelhouse"] = [pin for name, pin in choices.wheelhouse.items() if name not in (*runtime, "vllm")]
    return slices


def later_slice(choices: Choices, lock: Path) -> list[Pin]:
    """A test or dev lock, less the entries that a wheelhouse wheel stands in for.

    triton is not among those: its pin is strip_pins.py's job, in every build, with or without a wheelhouse.
    """
    pins = read_lock(lock, choices.arch)
    return [pin for name, pin in pins.items() if name == "triton" or name not in choices.wheelhouse]
