"""The stock lock under an image file's lock.

The file's lock records each stock pin that it has changed. So it can give its stock lock back, and locks to the
same bytes on a machine that has another lock of the release, or none.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_images import paths
from vllm_images.image_file.wanted import Wanted
from vllm_images.lock import lock_variants, store
from vllm_images.lock.give_way import FOR_TESTS
from vllm_images.lock.model import Pins, exact_pins
from vllm_tools.plan.additions import pin_files, read_additions, read_record
from vllm_tools.plan.extras import checked_extras
from vllm_tools.plan.pins import read_release
from vllm_tools.spec.devices import Variant
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Pin, read_file

# The pins of each file of a variant, by its name without .txt.
Files = dict[str, Pins]


def joined(files: Files, names: Iterable[str]) -> Pins:
    return {name: pin for each in names for name, pin in files.get(each, {}).items()}


def installed(files: Files) -> Pins:
    """Those that vllm-openai holds."""
    return joined(files, (name for name in files if name not in FOR_TESTS and "/" not in name))


def _read(folder: Path, arch: str) -> Files:
    return {name[:-4]: exact_pins(read_file(folder / name), arch) for name in pin_files(folder)}


def _on_this_machine(release: str, variant: str) -> Path | None:
    root = paths.locks_holding(release)
    return root / release / variant if root and (root / release / variant).is_dir() else None


def differences(stock: Files, ours: Files) -> dict[str, str]:
    """For each "FILE NAME" that has changed, its stock version and hashes. They are empty for a new package."""

    def text(pin: Pin | None) -> str:
        return " ".join([pin.version, *sorted(pin.hashes)]) if pin else ""

    return {
        f"{file} {name}": text(pins.get(name))
        for file, pins in sorted(stock.items())
        for name in sorted(pins.keys() | ours[file].keys())
        if text(pins.get(name)) != text(ours[file].get(name))
    }


@dataclass(frozen=True)
class Locked:
    """One variant of an image file's lock."""

    release: str
    record: dict[str, Any]
    files: Files
    stock: Files
    """Empty if an older lock has no record of it, and this machine has no lock of the release."""

    @classmethod
    def read(cls, folder: Path, arch: str) -> "Locked":
        release, record, files = folder.parent.name, read_record(folder) or {}, _read(folder, arch)
        stock: Files = {}
        if "stock" in record:
            stock = {
                name: dict(pins) for name, pins in files.items() if name != "additions" and "/" not in name
            }
            for key, text in record["stock"].items():
                file, _, name = key.partition(" ")
                stock.setdefault(file, {}).pop(name, None)
                if words := text.split():
                    stock[file][name] = Pin(name, words[0], frozenset(words[1:]))
        if record and record["inputs"]["arch"] != arch:  # Its hashes are those of other files.
            for pins in (*files.values(), *stock.values()):
                pins.update({name: replace(pin, hashes=()) for name, pin in pins.items()})
        if not stock and (other := _on_this_machine(release, folder.name)):
            stock = {name: pins for name, pins in _read(other, arch).items() if name in files}
        return cls(release, record, files, stock)


def _resolved(wanted: Wanted, variant: Variant, target: Path, earlier: Sequence[Locked]) -> Path:
    """Only this variant and architecture, starting from the stock pins that the file had."""
    file, start = wanted.file, []
    for each in earlier:
        record, files = {}, each.stock or each.files
        with suppress(ToolError):
            record = read_release(file.lock, each.release)
        names = (frozenset(record.get(key, ())) for key in ("set_aside", "upgraded"))
        start.append(store.Stored(each.release, {(variant.name, file.arch): joined(files, files)}, *names))
    only, extras = [replace(variant, arches=(file.arch,))], file.listed("extras")
    locked = lock_variants(target.name, only, start[::-1] or None, extras=extras, source=file.source)
    store.write(target, locked.files)
    if not (target / variant.name).is_dir():
        cause = f"vLLM {target.name} cannot be locked for {variant.name}."
        raise ToolError(cause, "Choose another `release`, or other `sources`.", code="no-lock")
    return target / variant.name


def find(
    wanted: Wanted, variant: Variant, release: str, earlier: Sequence[Locked], renew: bool, scratch: Path
) -> tuple[dict[str, Any], Files]:
    """The release's record and stock pins: from the file's own lock, or this machine's, or else resolved now.

    A checkout's requirements can change at any time, so they are always resolved.
    """
    file, groups = wanted.file, [*wanted.groups, *FOR_TESTS]
    folder = None if file.source else _on_this_machine(release, variant.name)
    for own in (each for each in earlier if each.release == release and "stock" in each.record):
        if own.stock.keys() >= set(groups) and not (renew and folder) and not file.source:
            with suppress(ToolError):  # A damaged lock only suggests versions.
                read_additions(file.lock / release / variant.name, file.arch)
                return read_release(file.lock, release), {name: own.stock[name] for name in groups}
    folder = folder or _resolved(wanted, variant, scratch / "stock" / release, earlier)
    checked_extras(file.listed("extras"), variant.device, folder)
    files = _read(folder, file.arch)
    return read_release(folder.parents[1], release), {name: files.get(name, {}) for name in groups}
