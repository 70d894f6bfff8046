"""What went into an image, as the predicate of a SLSA v1 provenance. docs/checking.md describes its build type."""

from collections.abc import Iterator
from typing import Any

from vllm_images.engine import labels_of
from vllm_images.report.inventory import Inventory
from vllm_tools.spec.options import OPTIONS

BUILD_TYPE = "urn:vllm-images:build:1"
BUILDER = "urn:vllm-images:builder"
# Only labels that the build itself sets are repeated. A user's own, like a model's arguments, may name anything.
_SETTINGS = (
    *(f"vllm-images.{name}" for name in ("device", "target", "model", "modified", "warmed-on")),
    *(option.label for option in OPTIONS if option.label.startswith("vllm-images.")),
)


def _inputs(inventory: Inventory) -> Iterator[dict[str, Any]]:
    for name, digest in sorted(inventory.receipts.items()):
        yield {"name": f"installed/{name}.txt", "digest": {"sha256": digest}}
    for name, digest in inventory.patches.items():
        yield {"name": f"patches/{name}", "digest": {"sha256": digest.removeprefix("sha256:")}}
    for model in inventory.models:
        digests = {"sha256": model.sha256} | ({"gitCommit": model.commit} if model.commit else {})
        yield {"name": model.role, "digest": digests} | ({"uri": str(model.purl)} if model.purl else {})


def predicate(inventory: Inventory) -> dict[str, Any]:
    labels = labels_of(inventory.details)
    settings = {name.removeprefix("vllm-images."): labels[name] for name in _SETTINGS if labels.get(name)}
    return {
        "buildDefinition": {
            "buildType": BUILD_TYPE,
            "externalParameters": settings,
            "resolvedDependencies": list(_inputs(inventory)),
        },
        "runDetails": {
            "builder": {"id": BUILDER, "version": {"vllm-images": labels.get("vllm-images.version", "")}},
        },
    }
