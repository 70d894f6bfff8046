"""Which GPUs vLLM's extensions have code for, and which driver that code needs.

A build records this in gpu-code.json, so that a start need not search the extensions.
"""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tools.common.gpu import fatbin
from vllm_tools.common.gpu.fatbin import Code
from vllm_tools.spec.gpus import Target, Version, cuda_of_ptx, dotted

RECORD = Path("/opt/vllm-images/gpu-code.json")
FORMAT = 1

Inventory = Mapping[str, Mapping[frozenset[Code], int]]
"""For each extension, by its path below the vllm package, how many units hold each set of code."""

FLASH_ATTENTION_2 = "_vllm_fa2_C"
_PURPOSES = {
    "_C_stable_libtorch": "kernels for quantised models, such as Marlin for GPTQ and AWQ",
    "_moe_C_stable_libtorch": "kernels for quantised MoE models, such as Marlin",
    FLASH_ATTENTION_2: "FlashAttention 2",
}


class Shortfall(NamedTuple):
    """The units of one extension that a driver is too old to compile."""

    extension: str
    failing: int
    total: int
    cuda: Version

    def __str__(self) -> str:
        return describe(self.extension, self.failing, self.total)


def describe(extension: str, failing: int, total: int) -> str:
    purpose = f" ({_PURPOSES[extension]})" if extension in _PURPOSES else ""
    return f"{failing} of {total} units of {extension}{purpose}"


def module_name(path: str) -> str:
    return Path(path).name.partition(".")[0]


def best_code(code: Iterable[Code], capability: Version) -> Code | None:
    """What the driver takes from a unit. None means that the unit is for other GPUs, and vLLM does not call it."""
    usable = [
        each for each in code if (each.target.compiles_for if each.ptx else each.target.runs_on)(capability)
    ]
    return max(usable, key=lambda each: (each.ptx is None, each.target), default=None)


def has_code(inventory: Inventory, capability: Version) -> bool:
    return any(best_code(code, capability) for units in inventory.values() for code in units)


def shortfalls(inventory: Inventory, capability: Version, cuda: Version) -> list[Shortfall]:
    """What cannot load on that GPU, with a driver that supports that CUDA version."""
    found = []
    for path, units in inventory.items():
        needs: Counter[Version] = Counter()
        for code, count in units.items():
            if (best := best_code(code, capability)) and best.ptx and cuda_of_ptx(best.ptx) > cuda:
                needs[cuda_of_ptx(best.ptx)] += count
        if needs:
            found.append(Shortfall(module_name(path), needs.total(), sum(units.values()), max(needs)))
    return found


def scan(package: Path) -> dict[str, Any]:
    """The content of gpu-code.json, for the vllm package in that folder."""
    extensions = {str(path.relative_to(package)): _describe(path) for path in sorted(package.rglob("*.so"))}
    return {"format": FORMAT, "extensions": {name: each for name, each in extensions.items() if each["code"]}}


def _describe(library: Path) -> dict[str, Any]:
    counts = Counter(unit.code for unit in fatbin.units(library))
    code = [
        {
            "units": count,
            "native": [str(target) for target in sorted(target for target, ptx in held if not ptx)],
            "ptx": dict(sorted((str(target), dotted(ptx)) for target, ptx in held if ptx)),
        }
        for held, count in counts.items()
    ]
    return {"bytes": library.stat().st_size, "code": code}


def _target(text: str) -> Target:
    major, minor = text.rstrip("af").split(".")
    return Target(int(major), int(minor), text.lstrip("0123456789."))


def parse(record: Mapping[str, Any]) -> Inventory:
    return {
        path: {
            frozenset(
                [Code(_target(target)) for target in each["native"]]
                + [Code(_target(target), _target(ptx).capability) for target, ptx in each["ptx"].items()]
            ): each["units"]
            for each in extension["code"]
        }
        for path, extension in record["extensions"].items()
    }


def installed(package: Path, record: Path = RECORD) -> Inventory:
    """The build's record, unless an extension has been replaced since. Then the extensions themselves are read."""
    try:
        data = json.loads(record.read_bytes())
        sizes = (
            (package / path).stat().st_size == each["bytes"] for path, each in data["extensions"].items()
        )
        if data["format"] == FORMAT and all(sizes):
            return parse(data)
    except (OSError, ValueError, KeyError):
        pass
    return parse(scan(package))
