"""Writes the folder of a download step: what it fetches, and what it passes on to the steps that use the files."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_tools.plan.choices import Choices
from vllm_tools.plan.steps import REQUIREMENTS, copy_tools, write_step
from vllm_tools.spec.requirements import Pin
from vllm_tools.steps import FILES, PINS


def pin_lines(pins: list[Pin]) -> str:
    return "".join(f"{pin.line()}\n" for pin in pins)


def add_wheels(group: Path, pins: list[Pin]) -> None:
    """These need no download: each pin's `url` is a path."""
    (group / FILES).mkdir(parents=True, exist_ok=True)
    for pin in pins:
        shutil.copyfile(pin.url, group / FILES / Path(pin.url).name)
    (group / PINS).write_text(pin_lines(pins))


def write_install(choices: Choices, folder: Path, pins: list[Pin]) -> None:
    """Only wheels that the tests run are slimmed: PyPI's, on x86_64."""
    rules = defaultdict(list)
    if choices.arch == "x86_64" and choices.sources == "pypi":
        slimmed = {pin.name for pin in pins if pin.origin == "pypi"}
        for line in (REQUIREMENTS / f"slim/{choices.device}.txt").read_text().splitlines():
            if (fields := line.partition("#")[0].split()) and fields[0] in slimmed:
                rules[fields[0]].append(fields[1:])
    write_step("install", folder, {"slim": rules})


class Download:
    def __init__(self, choices: Choices, folder: Path) -> None:
        self.choices, self.folder = choices, folder
        self.inputs: dict[str, Any] = {"index": choices.arguments["PYPI_INDEX"], "arch": choices.arch}
        self.inputs |= {"places": {}, "debian": {}, "debian_source": {}, "unpack": []}

    def group(self, name: str, pins: list[Pin]) -> Path:
        """Returns the folder that the step passes on as /out/NAME."""
        add_wheels(out := self.folder / "out" / name, [pin for pin in pins if pin.origin == "wheelhouse"])
        remote = [pin for pin in pins if pin.origin != "wheelhouse"]
        (lock := self.folder / f"pins/{name}.txt").parent.mkdir(parents=True, exist_ok=True)
        lock.write_text(pin_lines(remote))
        self.inputs["places"][name] = {
            pin.name: {"origin": pin.origin, "url": pin.url, "sdist_only": pin.sdist_only}
            for pin in remote
            if pin.url or pin.sdist_only
        }
        return out

    def layer(self, name: str, pins: list[Pin], debian: Mapping[str, str] | None = None) -> Path:
        """A group that `/step/install` installs. `debian` has each package's minimum version, or an empty one."""
        write_install(self.choices, out := self.group(name, pins), pins)
        if debian:
            self.inputs["debian"][name] = debian
            copy_tools(out, "apt/apt.sh")
        return out

    def write(self) -> None:
        write_step("download", self.folder, self.inputs)
