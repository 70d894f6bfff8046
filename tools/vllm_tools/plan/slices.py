"""Sorts every pin of a build into a group, and says which host it comes from. The build and `fetch` download these."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from vllm_tools.plan.choices import Choices
from vllm_tools.spec.devices import DEVICES
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import lock_groups
from vllm_tools.spec.requirements import Pin, read_lock

Groups = dict[str, list[Pin]]


def _layer(pin: Pin, device: str) -> str:
    """The whole +cpu torch family comes from one index, and changes together."""
    return "torch" if pin.origin == "index" else DEVICES[device].layer_of(pin.name)


def triton_cpu_url(release: Mapping[str, Any], hosts: Mapping[str, str]) -> str:
    url: str = release["triton_cpu"]["url"]
    mirror = hosts.get("GITHUB_MIRROR", "").rstrip("/")
    return mirror + urlsplit(url).path if mirror else url


def _runtime_pins(choices: Choices, hosts: Mapping[str, str]) -> dict[str, Pin]:
    pins = read_lock(choices.lock_folder / "runtime.txt", choices.arch)
    for name, pin in pins.items():
        if pin.version.endswith("+cpu"):
            pins[name] = replace(pin, origin="index", url=hosts["TORCH_INDEX"].rstrip("/"))
    if choices.triton_cpu:
        wheel = choices.release["triton_cpu"]
        url = triton_cpu_url(choices.release, hosts)
        pins["triton"] = Pin(
            "triton", wheel["version"], (wheel["sha256"],) if wheel["sha256"] else (), "url", url
        )
    return pins


def _flashinfer_kernels(runtime: Mapping[str, Pin], index: str) -> list[Pin]:
    """They are on an index of their own, where no hash is known beforehand."""
    if "flashinfer-python" not in runtime:
        cause = "FlashInfer's kernels were asked for, and the lock has no flashinfer-python"
        raise ToolError(cause, "leave out --flashinfer-kernels", code="conflicting-options")
    version = runtime["flashinfer-python"].version
    cuda = "cu" + "".join(runtime["nvidia-cuda-runtime"].version.split(".")[:2])
    return [
        Pin("flashinfer-cubin", version, (), "index", index),
        Pin("flashinfer-jit-cache", f"{version}+{cuda}", (), "index", f"{index}/{cuda}"),
    ]


def runtime_slices(choices: Choices, hosts: Mapping[str, str]) -> Groups:
    """The layers of vllm-openai below vLLM itself."""
    runtime = _runtime_pins(choices, hosts)
    slices: Groups = {name: [] for name in DEVICES[choices.device].layers}
    for name, pin in runtime.items():
        slices[_layer(pin, choices.device)].append(choices.wheelhouse.get(name, pin))
    extras: dict[str, Pin] = {}
    for group in lock_groups(choices.extras):
        extras |= read_lock(choices.lock_folder / f"{group}.txt", choices.arch)
    if choices.arguments.get("FLASHINFER_KERNELS") == "yes":
        kernels = _flashinfer_kernels(runtime | choices.wheelhouse, hosts["FLASHINFER_INDEX"].rstrip("/"))
        extras |= {pin.name: pin for pin in kernels}
    slices["extras"] = [extras[name] for name in sorted(extras) if name not in choices.wheelhouse]
    # A wheel is always installed in vllm-openai, even if only an extra or the tests lock its package.
    slices["wheelhouse"] = [pin for name, pin in choices.wheelhouse.items() if name not in (*runtime, "vllm")]
    return slices


def later_slice(choices: Choices, name: str) -> list[Pin]:
    """The test or dev lock, less the entries that a wheelhouse wheel stands in for.

    triton is not among those: its pin is strip_pins.py's job, in every build, with or without a wheelhouse.
    """
    pins = read_lock(choices.lock_folder / f"{name}.txt", choices.arch).values()
    return [pin for pin in pins if pin.name == "triton" or pin.name not in choices.wheelhouse]


def vllm_slices(choices: Choices, hosts: Mapping[str, str]) -> Groups:
    """The release's source, and the wheel that the image's vLLM is made from."""
    release, version = choices.release, choices.release["release"]
    if choices.vllm_origin == "wheelhouse":
        wheel = choices.wheelhouse["vllm"]
    elif choices.vllm_origin == "index":
        wheel = Pin(
            "vllm", choices.vllm_version, (), "index", f"{hosts['VLLM_INDEX'].rstrip('/')}/{version}/cpu"
        )
    else:
        wheel = Pin("vllm", version, (release["wheels"][choices.arch]["sha256"],))
    return {
        "release": [Pin("vllm", version, (release["sdist"]["sha256"],), sdist_only=True)],
        "wheel": [wheel],
    }


def added_slices(choices: Choices) -> Groups:
    """An image file's wheels, and for each of its packages that has none, the source and the tools that build it."""
    pins, built = choices.additions.pins, choices.additions.build_tools
    groups = {"additions": [pin for name, pin in pins.items() if name not in built]}
    for name, tools in built.items():
        groups |= {
            f"sources/{name}/tools": tools,
            f"sources/{name}/source": [pins[name]] if name in pins else [],
        }
    return groups
