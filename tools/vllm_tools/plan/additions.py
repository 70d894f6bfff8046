"""What an image file adds to a variant's lock: additions.txt, build/NAME.txt and vllm-image.json.

From format 2, vllm-image.json lists every pin and ends with a digest of it all. A resolution is valid only as a whole,
so two branches that change the lock conflict in that line, and a lock that was merged as text does not match it.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_tools.plan.pins import read_release
from vllm_tools.spec.changes import FROM_IMAGE_FILE
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import lock_groups
from vllm_tools.spec.files import parse_json, read_bytes, refuse_conflict
from vllm_tools.spec.requirements import Pin, parse_entry, read_lock

RECORD = "vllm-image.json"
FORMAT = 2
LOCK_AGAIN = "run `vllm-images lock` beside the image file, and commit the result"
_REPAIR = f"{LOCK_AGAIN}. That repairs the lock, and keeps every pin that it can"
_INPUTS = ("extras", "packages", "overrides", "unprotect", "build-tools", "constraints")
TABLES = ("local", "overrides", "upgraded", "stock")
_PIN_FILE = re.compile(r"(build/)?\w[\w.-]*\.txt")
_VIA = re.compile(r"^ +# via (.*\S)", re.MULTILINE)

Files = Mapping[str, Mapping[str, Pin]]


@dataclass(frozen=True)
class Local:
    """A package that the image file names by path or URL."""

    source: str
    file: str
    """Its name in the `packages` folder of the `additions` context."""
    version: str = ""
    """Empty for a folder or an sdist."""
    sha256: str = ""
    """Empty for a folder, whose code may change without a new lock."""
    replaces: bool = False
    """It stands for vLLM or a locked package, and so goes through the wheelhouse."""


@dataclass(frozen=True)
class Additions:
    pins: dict[str, Pin] = field(default_factory=dict)
    local: dict[str, Local] = field(default_factory=dict)
    build_tools: dict[str, list[Pin]] = field(default_factory=dict)
    """For each package that has no wheel."""
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each package, its `version` and the `ranges` that it does not meet."""

    @property
    def versions(self) -> dict[str, str]:
        """Empty where only the build will know."""
        local = {name: each.version for name, each in self.local.items() if not each.replaces}
        return {name: pin.version for name, pin in self.pins.items()} | local


def damaged(cause: str) -> ToolError:
    return ToolError(cause, _REPAIR, code="bad-lock")


def read_text(path: Path) -> str:
    return read_bytes(path, "bad-lock").decode("utf-8-sig", "replace")


def refuse_conflicts(folder: Path) -> None:
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".txt", ".json") and path.is_file():
            refuse_conflict(read_text(path), path, "bad-lock", _REPAIR)


def pin_files(folder: Path) -> list[str]:
    paths = (*folder.glob("*.txt"), *folder.glob("build/*.txt"))
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=asdict).encode()).hexdigest()


def mark(pin: Pin) -> str:
    """Its version, and enough of its hashes to see that they were changed by mistake."""
    return f"{pin.version} {digest(sorted(pin.hashes))[:12]}"


def sealed(record: Mapping[str, Any], files: Files, release: Mapping[str, Any]) -> dict[str, Any]:
    """The whole record of a lock with these files and this release.json."""
    whole = {"format": FORMAT, **{key: record[key] for key in ("inputs", *TABLES) if key in record}}
    whole["pins"] = {
        file: {name: mark(files[file][name]) for name in sorted(files[file])} for file in sorted(files)
    }
    return whole | {"digest": digest([whole, release])}


def record_text(record: Mapping[str, Any]) -> str:
    return json.dumps(record, indent=2, default=asdict) + "\n"


def _is_well_formed(record: dict[str, Any]) -> bool:
    texts = [record["inputs"]["arch"], *(text for key in _INPUTS for text in record["inputs"][key])]
    texts += [each["version"] for each in record["overrides"].values()]
    texts += [each.source for each in record["local"].values()]
    texts += [text for pins in record["pins"].values() for text in pins.values()]
    for text in (*record.get("upgraded", {}).values(), *filter(None, record.get("stock", {}).values())):
        Version(text.split()[0])
    return all(isinstance(text, str) for text in texts) and all(map(_PIN_FILE.fullmatch, record["pins"]))


def read_record(folder: Path) -> dict[str, Any] | None:
    """None in a lock that no image file made."""
    path = folder / RECORD
    if not path.exists():
        return None
    try:
        record: dict[str, Any] = parse_json(read_bytes(path, "bad-lock"))
        if record["format"] > FORMAT:
            cause = f"{path} has format {record['format']}, which is too new"
            raise ToolError(cause, "update vllm-images", code="lock-too-new")
        if record["format"] == 1:
            record.setdefault("pins", {})
            record["inputs"].setdefault("constraints", [])
        record["local"] = {name: Local(**each) for name, each in record["local"].items()}
        if _is_well_formed(record):
            return record
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise damaged(f"{path} is damaged")


def _changed_pins(folder: Path, record: Mapping[str, Any], files: Files) -> Iterator[str]:
    for file in sorted({*record["pins"], *files}):
        written, found = record["pins"].get(file, {}), files[file]
        for name in sorted(written.keys() - found.keys()):
            yield f"{folder / file} lacks its entry for {name}"
        for name in (name for name, pin in found.items() if mark(pin) != written.get(name)):
            yield f"{folder / file} has an entry for {name} that was edited or merged"


def _unmet(folder: Path, record: Mapping[str, Any], files: Files) -> Iterator[str]:
    """What the contents themselves show, which is all there is to go by in format 1."""
    inputs, local = record["inputs"], record["local"]
    installed = [file for file in files if file not in ("test.txt", "dev.txt") and "/" not in file]
    pins = {name: pin for file in installed for name, pin in files[file].items()}
    present = {*pins, *local, "vllm", "the image file"}
    for file in installed:
        askers = {name for line in _VIA.findall(read_text(folder / file)) for name in line.split(", ")}
        yield from (f"{folder} lacks its entry for {name}" for name in sorted(askers - present))
    sources = tuple(each.source for each in local.values())
    overridden = {parse_entry(text, RECORD).name for text in inputs["overrides"]}
    for key in ("packages", "overrides", "constraints"):
        for text in (text for text in inputs[key] if not text.startswith(sources)):
            entry = parse_entry(
                re.sub(r"( [0-9a-f]+)+$", "", text), f"an entry of `{key}` in {folder / RECORD}"
            )
            if entry.name not in present and key != "constraints":
                yield f"{folder} lacks its entry for {entry.name}"
            elif entry.name in pins.keys() - local.keys() and (
                key == "overrides" or entry.name not in overridden
            ):
                version = pins[entry.name].version
                if not entry.requirement.specifier.contains(version, prereleases=True):
                    yield f"{folder} has {entry.name} {version}, and the image file asks for {entry.requirement}"


def _whole_files(folder: Path, record: Mapping[str, Any], arch: str) -> Files:
    """The pins of each file, if the lock is as `vllm-images lock` wrote it."""
    groups = ["runtime", "test", "dev", *lock_groups(record["inputs"]["extras"])]
    groups += [f"build/{name}" for name, each in record["local"].items() if not each.version]
    needed = {FROM_IMAGE_FILE, "../release.json", *record["pins"], *(f"{group}.txt" for group in groups)}
    if missing := sorted(file for file in needed if not (folder / file).is_file()):
        raise damaged(f"{os.path.normpath(folder / missing[0])} is missing")
    try:
        release = read_release(folder.parents[1], folder.parent.name)
        files = {file: read_lock(folder / file, arch) for file in pin_files(folder)}
        faults = [
            *(_changed_pins(folder, record, files) if record["pins"] else ()),
            *_unmet(folder, record, files),
        ]
    except ToolError as error:
        raise (error if error.code == "lock-too-new" else damaged(error.cause)) from None
    if faults:
        raise damaged(faults[0])
    if record["format"] > 1 and record.get("digest") != sealed(record, files, release)["digest"]:
        raise damaged(f"{folder} or its release.json was edited, or merged from two locks")
    return files


def read_additions(folder: Path, arch: str) -> Additions:
    runtime = folder / "runtime.txt"
    has_our_header = runtime.is_file() and "Generated by `vllm-images lock`" in read_text(runtime)
    if not (has_our_header or (folder / RECORD).exists() or (folder / FROM_IMAGE_FILE).exists()):
        return Additions()  # A release's own lock.
    refuse_conflicts(folder)
    if not (record := read_record(folder)):
        raise damaged(f"{folder / RECORD} is missing")
    if (locked := record["inputs"]["arch"]) != arch:
        raise ToolError(
            f"the image file is locked for {locked}, and this build is for {arch}",
            f"set `platform` in the image file, and {LOCK_AGAIN}",
            code="stale-lock",
        )
    files = _whole_files(folder, record, arch)
    tools = {
        Path(file).stem: list(pins.values()) for file, pins in files.items() if file.startswith("build/")
    }
    return Additions(dict(files[FROM_IMAGE_FILE]), record["local"], tools, record["overrides"])
