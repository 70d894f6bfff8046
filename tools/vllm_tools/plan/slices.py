"""Decides which layer each pin goes into, and which host it comes from."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vllm_tools.plan.choices import Choices
from vllm_tools.spec.devices import DEVICES
from vllm_tools.spec.extras import lock_groups
from vllm_tools.spec.requirements import Pin, read_lock


def _layer(pin: Pin, device: str) -> str:
    """The whole +cpu torch family comes from one index, and changes together."""
    layers = DEVICES[device].layers
    return (
        "torch"
        if pin.origin == "index"
        else next(name for name in layers if re.fullmatch(layers[name], pin.name))
    )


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


def runtime_slices(choices: Choices, hosts: Mapping[str, str]) -> dict[str, list[Pin]]:
    runtime = _runtime_pins(choices, hosts)
    slices: dict[str, list[Pin]] = {name: [] for name in DEVICES[choices.device].layers}
    for name, pin in runtime.items():
        slices[_layer(pin, choices.device)].append(choices.wheelhouse.get(name, pin))
    extras: dict[str, Pin] = {}
    for group in lock_groups(choices.extras):
        extras |= read_lock(choices.lock_folder / f"{group}.txt", choices.arch)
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
