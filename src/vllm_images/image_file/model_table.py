"""An image file's `[model]`, and its part of the lock."""

from collections.abc import Callable
from dataclasses import replace

from vllm_images import model as models
from vllm_images.image_file.model import ImageFile
from vllm_images.network import Network
from vllm_tools.common.model import lock

FOLDER = "model"


def read(file: ImageFile) -> models.Model | None:
    """With its lock, if that is up to date."""
    if not (table := file.keys.get("model")):
        return None
    model = models.named(table["name"], table.get("args", []), table.get("include", []), file.path.parent)
    locked = lock.read_lock(file.lock / FOLDER)
    return replace(model, locked=locked if model.fits(locked) and not model.folder else None)


def lock_texts(
    file: ImageFile, network: Network, upgrade: bool, tell: Callable[[str], None]
) -> dict[str, str]:
    """The commit stays until the file names another model or revision, or the user upgrades."""
    if not (model := read(file)) or model.folder:
        return {}
    earlier = lock.read_lock(file.lock / FOLDER)
    if upgrade or not (locked := model.locked):
        stays = earlier and not upgrade and earlier.inputs.get("model") == model.name
        name = f"{model.served_name}@{earlier.commit}" if earlier and stays else model.name
        found = models.resolved(replace(model, name=name, locked=None), network).locked
        assert found
        locked = replace(found, inputs=model.lock_inputs)
    if not earlier or earlier.commit != locked.commit:
        tell(f"{locked.name}: {earlier.commit[:12] if earlier else 'none'} -> {locked.commit[:12]}")
    return {f"{FOLDER}/{lock.NAME}": locked.text()}
