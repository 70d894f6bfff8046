"""What `lock` starts from: all that can be trusted in an earlier lock, which may be merged, edited or incomplete."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_images.image_file import model_table
from vllm_images.image_file.check import MODEL_DIGEST, model_digest
from vllm_images.image_file.model import ImageFile
from vllm_images.model import Model
from vllm_tools.common.model.lock import NAME as MODEL_LOCK
from vllm_tools.common.model.lock import read_lock
from vllm_tools.plan.additions import RECORD, TABLES, mark, pin_files, read_record, read_text, record_text
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import parse_json
from vllm_tools.spec.requirements import Pin, logical_lines, parse_entry

# After each of git's conflict markers, whose lines follow. The common ancestor's are neither side's.
_SIDES_AFTER = {"<<<<<<<": (0,), "|||||||": (), "=======": (1,), ">>>>>>>": (0, 1)}


def _sides(path: Path) -> list[str]:
    """Our text and theirs if the file has a merge conflict, and nothing if it is missing."""
    if not path.is_file():
        return []
    sides: tuple[list[str], list[str]] = ([], [])
    owners: tuple[int, ...] = (0, 1)
    for line in read_text(path).splitlines(keepends=True):
        owners = _SIDES_AFTER.get(line[:7], owners)
        for owner in owners if line[:7] not in _SIDES_AFTER else ():
            sides[owner].append(line)
    return list(dict.fromkeys(map("".join, sides)))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def _drop(path: Path, error: ToolError) -> None:
    """Removes a damaged file from the copy. Any other error is the user's to see."""
    if error.code != "bad-lock":
        raise error
    path.unlink()


def _pins(path: Path, marks: dict[str, set[str]]) -> list[Pin]:
    """Of two versions, the higher stays. A pin that `lock` did not write keeps its version but not its hashes."""
    found = defaultdict(list)
    for line in (line for side in _sides(path) for _, line in logical_lines(side)):
        with suppress(ToolError, InvalidVersion):
            entry = parse_entry(line, "")
            pin = Pin(entry.name, str(Version(entry.pinned or "")), sorted(entry.hashes))
            found[pin.name].append(
                pin if not marks or mark(pin) in marks.get(pin.name, ()) else replace(pin, hashes=())
            )
    for name in marks.keys() - found.keys():
        with suppress(InvalidVersion):
            found[name] = [Pin(name, str(Version(each.partition(" ")[0]))) for each in marks[name]]
    return [max(pins, key=lambda pin: (Version(pin.version), len(pin.hashes))) for pins in found.values()]


def _variant(folder: Path, copy: Path) -> None:
    marks: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    kept = None
    for side in reversed(_sides(folder / RECORD)):
        _write(copy / RECORD, side)
        try:
            record = read_record(copy) or {}
        except ToolError as error:
            _drop(copy / RECORD, error)
            continue
        for file, pins in record.get("pins", {}).items():
            for name, each in pins.items():
                marks[file][name].add(each)
        if kept:  # Each side may have locked the hash of a URL, an override or an upgrade.
            record |= {key: kept[key] | record.get(key, {}) for key in TABLES if key in kept}
        kept = record
    if kept:
        _write(copy / RECORD, record_text(kept))
    for file in {*pin_files(folder), *marks}:
        _write(copy / file, "".join(f"{pin.line()}\n" for pin in _pins(folder / file, marks[file])))


def _model(model: Model, lock: Path, copy: Path) -> None:
    """The side that is for this model or adapter stays. If `lock` did not write it so, only its commit does."""
    sides, digests = _sides(lock / MODEL_LOCK), [each.strip() for each in _sides(lock / MODEL_DIGEST)]
    usable = {}
    for side in reversed(sides):
        with suppress(ValueError, LookupError, TypeError):
            fields = parse_json(side.encode())
            _write(copy / MODEL_LOCK, side)
            try:
                fits = model.fits(read_lock(copy))
            except ToolError as error:
                _drop(copy / MODEL_LOCK, error)
                continue
            is_whole = model_digest(side) in digests if digests else len(sides) == 1
            fields["inputs"] |= (
                {} if is_whole else {"damaged": True}
            )  # With other inputs, the Hub is asked again.
            usable[fits, is_whole] = json.dumps(fields)
    if usable:
        _write(copy / MODEL_LOCK, usable[max(usable)])


def salvaged(file: ImageFile, scratch: Path) -> ImageFile:
    """The image file with a readable copy of its lock in `scratch`."""
    copy = replace(file, lock=scratch)
    for folder in file.lock.glob("[0-9]*/*/"):
        _variant(folder, scratch / folder.relative_to(file.lock))
    for name, model in model_table.from_the_hub(file).items():
        _model(model, file.lock / name, scratch / name)
    return copy
