"""An image file's `[model]`, and its part of the lock: a folder for the model, and one in that for each adapter."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from vllm_images import model as models
from vllm_images.image_file.model import ImageFile
from vllm_images.network import Network
from vllm_tools.common.model import lock, lora

FOLDER = "model"


def _folder(adapter: str) -> str:
    return f"{FOLDER}/adapters/{adapter}"


def _unlocked(file: ImageFile) -> models.Model | None:
    if not (table := file.keys.get("model")):
        return None
    model = models.named(table["name"], table.get("args", []), table.get("include", []), file.path.parent)
    return models.with_adapters(model, table.get("adapters", {}), file.path.parent)


def from_the_hub(file: ImageFile) -> dict[str, models.Model]:
    """What needs a lock, by its folder there."""
    if not (model := _unlocked(file)):
        return {}
    parts = {_folder(name): adapter for name, adapter in model.adapters.items()}
    parts = {FOLDER: replace(model, adapters={}), **parts}
    return {folder: each for folder, each in parts.items() if not each.folder}


def _locked(model: models.Model, folder: Path) -> models.Model:
    locked = None if model.folder else lock.read_lock(folder)
    return replace(model, locked=locked if model.fits(locked) else None)


def read(file: ImageFile) -> models.Model | None:
    """With each of its locks that is up to date."""
    if not (model := _unlocked(file)):
        return None
    model = models.each_adapter(model, lambda name, adapter: _locked(adapter, file.lock / _folder(name)))
    return _locked(model, file.lock / FOLDER)


def lock_texts(
    file: ImageFile, network: Network, upgrade: bool, tell: Callable[[str], None]
) -> dict[str, str]:
    """A commit stays until the file names another repository or revision, or the user upgrades."""
    texts = {}
    for folder, model in from_the_hub(file).items():
        locked = earlier = lock.read_lock(file.lock / folder)
        if upgrade or not (locked and model.fits(locked)):
            stays = earlier and not upgrade and earlier.inputs.get("model") == model.name
            name = f"{model.served_name}@{earlier.commit}" if earlier and stays else model.name
            with lora.naming(Path(folder).name) if model.is_adapter else nullcontext():
                found = models.resolved(replace(model, name=name), network).locked
            assert found
            locked = replace(found, inputs=model.lock_inputs)
        if not earlier or earlier.commit != locked.commit:
            tell(f"{locked.name}: {earlier.commit[:12] if earlier else 'none'} -> {locked.commit[:12]}")
        texts[f"{folder}/{lock.NAME}"] = locked.text()
    return texts
