"""Writes /plan from the build arguments in the environment. Each later step mounts only its own folder.

python -m vllm_tools.plan               every step but two, image.json, and what each target must hold
python -m vllm_tools.plan TEST_LOCK     the steps that install the test and dev locks
"""

import json
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from vllm_tools import errors
from vllm_tools.model import FOLDER as MODEL_FOLDER
from vllm_tools.plan.choices import Choices, choose
from vllm_tools.plan.expected import expected_contents
from vllm_tools.plan.gpus import flashinfer_targets
from vllm_tools.plan.late_steps import late_inputs
from vllm_tools.plan.model import model_input
from vllm_tools.plan.slices import later_slice, runtime_slices
from vllm_tools.plan.steps import DEVICE_STEPS, INSTALL, SHARED_STEPS, TOOLS, write_step
from vllm_tools.spec.debian import installed_packages, listed_packages
from vllm_tools.spec.devices import device_named
from vllm_tools.spec.requirements import Pin

PLAN = Path("/plan")
SLIM = TOOLS / "slim"


def _write(name: str, content: Any) -> None:
    (PLAN / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1) + "\n")


def _slim_rules(choices: Choices) -> dict[str, list[list[str]]]:
    """Only wheels that the tests run are slimmed: PyPI's, on x86_64."""
    rules = defaultdict(list)
    if choices.arch == "x86_64" and choices.sources == "pypi":
        for line in (SLIM / f"{choices.device}.txt").read_text().splitlines():
            if fields := line.partition("#")[0].split():
                rules[fields[0]].append(fields[1:])
    return rules


def _entry(pin: Pin, step: str) -> dict[str, Any]:
    """A wheelhouse wheel is copied into the step's folder."""
    local = pin.origin == "wheelhouse"
    if local:
        (PLAN / step / "wheels").mkdir(exist_ok=True)
        shutil.copyfile(pin.url, PLAN / step / "wheels" / Path(pin.url).name)
    return {key: getattr(pin, key) for key in ("name", "version", "hashes", "origin")} | {
        "url": "" if local else pin.url
    }


def _write_slices(choices: Choices, slices: dict[str, list[Pin]]) -> None:
    rules = _slim_rules(choices)
    for name, pins in slices.items():
        write_step(INSTALL, PLAN / name)
        slim = {pin.name: rules[pin.name] for pin in pins if pin.name in rules and pin.origin == "pypi"}
        _write(
            f"{name}/slice.json", {"name": name, "pins": [_entry(pin, name) for pin in pins], "slim": slim}
        )


def _vllm_download(choices: Choices) -> dict[str, Any]:
    if choices.vllm_origin == "wheelhouse":
        return _entry(choices.wheelhouse["vllm"], "vllm-download")
    if choices.vllm_origin == "index":
        index = f"{choices.arguments['VLLM_INDEX'].rstrip('/')}/{choices.release['release']}/cpu"
        return {"origin": "index", "url": index, "version": choices.vllm_version, "arch": choices.arch}
    return {"origin": "pypi", **choices.release["wheels"][choices.arch]}


def main() -> None:
    choices = choose(os.environ, Path("/locks"), Path("/wheelhouse"))
    if len(sys.argv) > 1:
        locks = {"test": Path(sys.argv[1]), "dev": choices.lock_folder / "dev.txt"}
        _write_slices(choices, {name: later_slice(choices, lock) for name, lock in locks.items()})
        return

    steps = SHARED_STEPS | {name: DEVICE_STEPS[name] for name in device_named(choices.device).steps}
    for name, step in steps.items():
        write_step(step, PLAN / name)
    slices = runtime_slices(choices, choices.arguments)
    _write_slices(choices, slices)
    runtime = [pin for pins in slices.values() for pin in pins]
    versions = {pin.name: pin.version for pin in runtime}

    listed = {path.stem: listed_packages(path) for path in (TOOLS / "debian").glob("*.txt")}
    lacking = {name for name, optional in listed["runtime"].items() if optional} - installed_packages()
    debian = {name: [each for each in packages if each not in lacking] for name, packages in listed.items()}
    for target, contents in expected_contents(choices, runtime, debian).items():
        if target == "vllm-openai" and choices.arguments["MODEL"]:
            contents["paths"] = [*contents["paths"], MODEL_FOLDER]
        _write(f"{target}.json", contents)

    facts = choices.facts()
    vllm = {key: facts[key] for key in ("device", "release", "arch", "left_out")}
    vllm |= {"kernels": choices.kernels, "origin": choices.vllm_origin, "runtime": versions}
    vllm["overridden"] = sorted(choices.additions.overrides)
    inputs = {
        "sdist": choices.release["sdist"],
        "vllm-download": _vllm_download(choices),
        "repository": {"release": facts["release"]},
        "source": vllm,
        "wheel": vllm,
        "kernels": {"isa": choices.cpu_isa, "workaround": choices.arguments.get("ONEDNN_WORKAROUND")},
        "cuda-kernels": {"kernels": choices.kernels, "gpus": facts["gpus"]},
        "model-infos": {"cross_built": choices.cross_built},
        "model": model_input(choices.arguments, Path("/model")),
        "flashinfer-modules": {"targets": [str(target) for target in flashinfer_targets(choices)]},
        **late_inputs(choices, Path("/additions"), PLAN),
    }
    for name in inputs.keys() & steps.keys():
        _write(f"{name}/slice.json", inputs[name])
    for name in ("image.json", "with/image.json", "tools/image.json"):
        _write(name, facts | {"debian_left_out": sorted(lacking)})
    _write("with/with.txt", choices.arguments["WITH"] + "\n")


if __name__ == "__main__":
    errors.run(main)
