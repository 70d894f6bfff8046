"""Installs the packages of an image file or of WITH, and records the requirements that the image file overrides."""

from pathlib import Path

from vllm_tools.common import LOCK_DIR
from vllm_tools.image.verify.gate.dependencies import unmet
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.changes import FROM_IMAGE_FILE, Change, write_changes
from vllm_tools.spec.requirements import read_receipts
from vllm_tools.steps import read_slice
from vllm_tools.steps.install import install_files, write_lock


def _forget_replaced() -> None:
    """pip and the test requirements are installed earlier, and give way to an addition."""
    added = {pin.name for pin in read_receipts(*LOCK_DIR.glob(FROM_IMAGE_FILE))}
    for receipt in set(LOCK_DIR.glob("*.txt")) - {LOCK_DIR / FROM_IMAGE_FILE} if added else ():
        pins = read_receipts(receipt)
        if added.intersection(pin.name for pin in pins):
            write_lock(receipt.stem, [pin.line() for pin in pins if pin.name not in added])


def _record(overrides: dict[str, str]) -> None:
    """The gate accepts these unmet requirements, while the package keeps this version, and no others."""
    found = list(unmet(Environment.current()))
    needs = {name: tuple(sorted({each.need for each in found if each.name == name})) for name in overrides}
    write_changes({name: Change(v, v, needs[name]) for name, v in overrides.items() if needs[name]}, LOCK_DIR)


def main() -> None:
    install_files(Path(FROM_IMAGE_FILE).stem, {})
    _forget_replaced()
    if overrides := read_slice()["overrides"]:
        _record(overrides)
