"""The pins among a requirements file's entries."""

from vllm_tools.spec.requirements import Entry, Pin

from .model import Pins


def pins(entries: list[Entry], arch: str) -> Pins:
    """The exact pins among `entries` that hold on `arch`."""
    return {e.name: Pin(e.name, e.pinned, e.hashes) for e in entries if e.pinned and e.applies_to(arch)}
