"""The files of a variant's lock, and the pins in them."""

from vllm_tools.spec.extras import EXTRAS
from vllm_tools.spec.requirements import Entry, Pin

# The newest platform that uv can resolve for and that the image's C library runs.
MANYLINUX = "manylinux_2_39"
VLLM_EXTRAS = ("audio", "bench", "runai")

# Each lock file, and the files that are installed before it.
GROUPS: dict[str, tuple[str, ...]] = {
    "runtime": (),
    "test": ("runtime",),
    "dev": ("runtime", "test"),
    **{f"extra-{name}": ("runtime",) for name, each in EXTRAS.items() if each.locked and not each.on_top},
}
# The files that are resolved afterwards, one by one. A variant has those that fit it.
ON_TOP = {f"extra-{name}": each for name, each in EXTRAS.items() if each.on_top}
ALL_GROUPS = GROUPS | dict.fromkeys(ON_TOP, ("runtime",))

Pins = dict[str, Pin]
# Keyed by variant name and architecture.
Previous = dict[tuple[str, str], Pins]
Solution = dict[tuple[str, str], dict[str, Pins]]


def exact_pins(entries: list[Entry], arch: str) -> Pins:
    return {e.name: Pin(e.name, e.pinned, e.hashes) for e in entries if e.pinned and e.applies_to(arch)}


def public(version: str) -> str:
    """`version` without a local part such as +cpu."""
    return version.partition("+")[0]


def versions(pins: Pins) -> dict[str, str]:
    return {name: public(pin.version) for name, pin in pins.items()}
