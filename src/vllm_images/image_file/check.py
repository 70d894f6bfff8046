"""Whether an image file's lock is whole and up to date. This needs no network."""

from pathlib import Path
from typing import Any

from vllm_images import ui
from vllm_images.image_file import model_table
from vllm_images.image_file.model import ImageFile
from vllm_images.image_file.wanted import Wanted, read_wanted
from vllm_tools.common.model.lock import NAME as MODEL_NAME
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

MODEL_LOCK, MODEL_DIGEST = (f"{model_table.FOLDER}/{name}" for name in (MODEL_NAME, "digest.txt"))


def model_digest(text: str) -> str:
    """Of a model's lock, whatever its line ends. A lock of format 1 has none."""
    return digest(text.split())


def _check_model(file: ImageFile) -> None:
    path, saved = file.lock / MODEL_LOCK, file.lock / MODEL_DIGEST
    if "model" in file.keys and saved.is_file():
        if not path.is_file():
            raise damaged(f"{path} is missing")
        if model_digest(read_text(path)) != read_text(saved).strip():
            raise damaged(f"{path} was edited, or merged from two locks")
    if (model := model_table.read(file)) and not (model.folder or model.locked):
        raise stale(file, "is out of date: `model` changed")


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


def _folders(file: ImageFile) -> list[Path]:
    """The variants in the lock. git can leave an empty folder behind."""
    found = sorted(file.lock.glob("[0-9]*/*/"))
    return [folder for folder in found if pin_files(folder) or (folder / RECORD).exists()]


def devices(file: ImageFile) -> list[str]:
    """The file's own device, and any other that `lock --device` has added."""
    held = {folder.name for folder in _folders(file)}
    return list(dict.fromkeys([file.device, *(each.device for each in VARIANTS if each.name in held)]))


def folder_of(wanted: Wanted, variant: Variant) -> Path:
    return wanted.file.lock / wanted.file.release(variant, wanted.own_triton) / variant.name


def current_record(wanted: Wanted, device: str) -> dict[str, Any]:
    """The record of one locked variant of the device, once all of them have been found up to date."""
    file = wanted.file
    refuse_conflicts(file.lock)
    folders = [folder_of(wanted, variant) for variant in variants(file, device)]
    # A flag can choose any of the device's folders, also one that a merge has left behind.
    names = {each.name for each in device_named(device).variants.values()}
    held = [folder for folder in _folders(file) if folder.name in names]
    if not (locked := [folder for folder in folders if folder in held]):
        cause = f"has no lock of vLLM {folders[0].parent.name} for {device}"
        raise stale(file, cause if file.lock.exists() else "is missing", device)
    _check_model(file)
    stamp = wanted.stamp()
    records = {}
    for folder in held:
        if not (record := read_record(folder)):
            raise stale(file, f"is incomplete: {folder / RECORD} is missing", device)
        if changed := [f"`{key}`" for key, value in stamp.items() if record["inputs"][key] != value]:
            cause = f"is out of date: {', '.join(changed)} changed"
            raise stale(
                file, cause.replace("`arch`", "`platform`").replace("`constraints`", "`requirements`")
            )
        read_additions(folder, file.arch)
        records[folder] = record
    return records[locked[0]]


def check(file: ImageFile, device: str | None) -> None:
    wanted = read_wanted(file)
    for name in [device] if device else devices(file):
        current_record(wanted, name)
    ui.say(f"{file.lock} is up to date")
