"""Installs the added wheels, and records them and the requirements that the image file overrides."""

import os
from pathlib import Path

from packaging.utils import parse_wheel_filename

from vllm_tools import errors
from vllm_tools.build import LOCK_DIR, STEP, network, read_slice
from vllm_tools.build.index import sha256
from vllm_tools.build.install import precompiled, uv_install, write_lock
from vllm_tools.changes import FROM_IMAGE_FILE, Change, write_changes
from vllm_tools.gate.dependencies import unmet
from vllm_tools.gate.environment import Environment
from vllm_tools.spec.requirements import Pin, read_receipts

FOLDERS = (Path("/wheels"), Path("/built"), STEP / "wheels")


def _install(wheels: list[Path]) -> None:
    named = {wheel: parse_wheel_filename(wheel.name) for wheel in wheels}
    pins = [Pin(name, str(version), (sha256(wheel),)) for wheel, (name, version, *_) in named.items()]
    network.configure()
    os.environ["PATH"] = (
        "/usr/local/bin:" + os.environ["PATH"]
    )  # uv itself: the lock has made the guard's checks.
    with precompiled():
        uv_install("--no-index", *wheels)
    names = {pin.name for pin in pins}
    for receipt in LOCK_DIR.glob(
        "*.txt"
    ):  # pip and the test requirements come earlier, and may have been replaced.
        if names.intersection(pin.name for pin in read_receipts(receipt)):
            write_lock(receipt.stem, [pin.line() for pin in read_receipts(receipt) if pin.name not in names])
    write_lock(Path(FROM_IMAGE_FILE).stem, sorted(pin.line() for pin in pins))


def _record(overrides: dict[str, str]) -> None:
    """The gate accepts these unmet requirements, while the package keeps this version, and no others."""
    found = list(unmet(Environment.current()))
    needs = {name: tuple(sorted({each.need for each in found if each.name == name})) for name in overrides}
    write_changes({name: Change(v, v, needs[name]) for name, v in overrides.items() if needs[name]}, LOCK_DIR)


def main() -> None:
    if wheels := sorted(wheel for folder in FOLDERS for wheel in folder.glob("*.whl")):
        _install(wheels)
    if overrides := read_slice()["overrides"]:
        _record(overrides)


if __name__ == "__main__":
    errors.run(main)
