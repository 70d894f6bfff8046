"""Whether an image file's lock is whole and up to date. This needs no network."""

import re
from pathlib import Path
from typing import Any

from vllm_images import ui
from vllm_images.image_file import base_key, model_table
from vllm_images.image_file.model import ImageFile
from vllm_images.image_file.wanted import Wanted, read_wanted
from vllm_tools.common.model import lock as model_lock
from vllm_tools.plan.additions import (
    RECORD,
    damaged,
    digest,
    pin_files,
    read_additions,
    read_record,
    read_text,
    refuse_conflicts,
)
from vllm_tools.spec.devices import VARIANTS, Variant, device_named
from vllm_tools.spec.errors import ToolError

# It lies beside the lock of a model or an adapter.
MODEL_DIGEST = "digest.txt"
# The inputs that are not named after their key.
_KEYS = {"arch": "platform", "constraints": "requirements", "latest": "release"}


def model_digest(text: str) -> str:
    """Of a model's lock, whatever its line ends. A lock of format 1 has none."""
    return digest(text.split())


def _check_model(file: ImageFile) -> None:
    for folder, model in model_table.from_the_hub(file).items():
        path, saved = file.lock / folder / model_lock.NAME, file.lock / folder / MODEL_DIGEST
        if saved.is_file() and not path.is_file():
            raise damaged(f"{path} is missing")
        if saved.is_file() and model_digest(read_text(path)) != read_text(saved).strip():
            raise damaged(f"{path} was edited, or merged from two locks")
        if not model.fits(model_lock.read_lock(path.parent)):
            raise stale(file, f"is out of date: `{folder.replace('/', '.')}` changed")


def lock_command(file: ImageFile, device: str | None = None) -> str:
    words = ["vllm-images lock", *([f"--file {file.path}"] if file.path != Path("vllm-image.toml") else [])]
    return " ".join([*words, *([f"--device {device}"] if device not in (None, file.device) else [])])


def stale(file: ImageFile, cause: str, device: str | None = None, first: str = "") -> ToolError:
    fix = f"{first + ', run' if first else 'Run'} `{lock_command(file, device)}`, and commit {file.lock}."
    return ToolError(f"{file.lock} {cause}.", fix, code="stale-lock")


def variants(file: ImageFile, device: str) -> list[Variant]:
    """Those of the device that the file can be built as."""
    offered = [each for each in device_named(device).variants.values() if file.arch in each.arches]
    return [each for each in offered if each.sources == file.keys.get("sources")] or offered


def folders(file: ImageFile) -> list[Path]:
    """The variants in the lock, from the oldest release. git can leave an empty folder behind."""
    found = sorted(
        file.lock.glob("[0-9]*/*/"), key=lambda at: [*map(int, re.findall(r"\d+", at.parent.name))]
    )
    return [folder for folder in found if pin_files(folder) or (folder / RECORD).exists()]


def devices(file: ImageFile) -> list[str]:
    """The file's own device, and any other that `lock --device` has added."""
    held = held_releases(file)
    return list(dict.fromkeys([file.device, *(each.device for each in VARIANTS if each.name in held)]))


def held_releases(file: ImageFile) -> dict[str, str]:
    """The release of each variant in the lock. Of two that a merge has left, the newer one counts."""
    return {folder.name: folder.parent.name for folder in folders(file)}


def current_record(wanted: Wanted, device: str) -> dict[str, Any]:
    """The record of one locked variant of the device, once all of them have been found up to date."""
    file = wanted.file
    refuse_conflicts(file.lock)
    # A flag can choose any of the device's folders, also one that a merge has left behind.
    names = {each.name for each in device_named(device).variants.values()}
    held = [folder for folder in folders(file) if folder.name in names]
    names = {each.name for each in variants(file, device)}
    if not (locked := [at for at in held if at.name in names and file.release in (None, at.parent.name)]):
        cause = f"has no lock {f'of vLLM {file.release} ' if file.release else ''}for {device}"
        raise stale(file, cause if file.lock.exists() else "is missing", device)
    _check_model(file)
    if base_key.pinned(file) is None:
        raise stale(file, "is out of date: it has no digest for `base`")
    stamp = wanted.stamp()
    records = {}
    for folder in held:
        if not (record := read_record(folder)):
            raise stale(file, f"is incomplete: {folder / RECORD} is missing", device)
        inputs = {"latest": False} | record["inputs"]
        if changed := [f"`{_KEYS.get(key, key)}`" for key, value in stamp.items() if inputs[key] != value]:
            raise stale(file, f"is out of date: {', '.join(changed)} changed")
        read_additions(folder, file.arch)
        records[folder] = record
    return records[locked[-1]]


def check(file: ImageFile, device: str | None) -> None:
    wanted = read_wanted(file)
    for name in [device] if device else devices(file):
        current_record(wanted, name)
    ui.say(f"{file.lock} is up to date")
