"""Writes /plan/<slice>/ from the build arguments in the environment. Each later step mounts only its own folder.

python -m vllm_tools.plan               the runtime slices, the inputs of vLLM's own stages, and image.json
python -m vllm_tools.plan TEST_LOCK     the test and dev slices
"""

import json
import os
import shutil
import sys
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vllm_tools import errors
from vllm_tools.build.network import public_url
from vllm_tools.plan.choices import Choices, choose
from vllm_tools.plan.pins import Pin
from vllm_tools.plan.slices import later_slice, optional_pins, runtime_slices

PLAN = Path("/plan")
SLIM = Path("/kit/slim")


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1) + "\n")


def _slim_rules(choices: Choices) -> dict[str, list[list[str]]]:
    """Only wheels that the tests run are slimmed: PyPI's, on x86_64."""
    rules = defaultdict(list)
    if choices.arch == "x86_64" and choices.sources == "pypi":
        for line in (SLIM / f"{choices.device}.txt").read_text().splitlines():
            if fields := line.partition("#")[0].split():
                rules[fields[0]].append(fields[1:])
    return rules


def _take_wheel(pin: Pin, folder: Path) -> Pin:
    if pin.origin != "wheelhouse":
        return pin
    (folder / "wheels").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(pin.url, folder / "wheels" / Path(pin.url).name)
    return replace(pin, url="")


def _write_slices(choices: Choices, slices: dict[str, list[Pin]]) -> None:
    rules = _slim_rules(choices)
    for name, pins in slices.items():
        slim = {pin.name: rules[pin.name] for pin in pins if pin.name in rules and pin.origin == "pypi"}
        entries = [asdict(_take_wheel(pin, PLAN / name)) for pin in pins]
        _write(PLAN / name / "slice.json", {"name": name, "pins": entries, "slim": slim})


def _write_vllm(choices: Choices, runtime: dict[str, str]) -> None:
    release = choices.release
    _write(PLAN / "sdist/slice.json", release["sdist"])
    if own := choices.wheelhouse.get("vllm"):
        _take_wheel(own, PLAN / "vllm-download")
        download: dict[str, str] = {"origin": "wheelhouse"}
    elif choices.vllm_origin == "index":
        index = f"{public_url('VLLM_INDEX', os.environ['VLLM_INDEX'])}/{release['release']}/cpu"
        download = {
            "origin": "index",
            "url": index,
            "version": f"{release['release']}+cpu",
            "arch": choices.arch,
        }
    else:
        download = {"origin": "pypi", **release["wheels"][choices.arch]}
    _write(PLAN / "vllm-download/slice.json", download)
    _write(PLAN / "kernels/isa.txt", " ".join(choices.cpu_isa))
    keys = ("device", "release", "arch", "left_out")
    vllm = {key: choices.facts()[key] for key in keys} | {
        "kernels": choices.kernels,
        "origin": download["origin"],
    }
    _write(PLAN / "vllm/slice.json", vllm | {"runtime": runtime})


def main() -> None:
    choices = choose(os.environ, Path("/locks"), Path("/wheelhouse"))
    if len(sys.argv) > 1:
        locks = {"test": Path(sys.argv[1]), "dev": choices.lock_folder / "dev.txt"}
        _write_slices(choices, {name: later_slice(choices, lock) for name, lock in locks.items()})
        return
    slices = runtime_slices(choices, os.environ)
    _write_slices(choices, slices)
    installed = {pin.name: pin.version for pins in slices.values() for pin in pins}
    _write_vllm(choices, installed)
    _write(PLAN / "image.json", choices.facts())
    _write(PLAN / "with/image.json", choices.facts())
    _write(PLAN / "with/with.txt", os.environ.get("WITH", "") + "\n")
    later = [
        pin for name, pin in optional_pins(choices).items() if name not in installed and name != "triton"
    ]
    _write(PLAN / "with/pins.txt", "".join(f"{pin.name}=={pin.version}\n" for pin in later))


errors.run(main)
