"""What went into an image, as the predicate of a SLSA v1 provenance. docs/checking.md describes its build type."""

import re
from collections.abc import Iterator
from typing import Any

from vllm_images import base
from vllm_images.engine import labels_of
from vllm_images.image_file import repository
from vllm_images.report.inventory import Inventory
from vllm_tools.spec.options import OPTIONS

BUILD_TYPE = "urn:vllm-images:build:1"
BUILDER, UNKNOWN_BUILDER = "urn:vllm-images:builder", "urn:vllm-images:unknown-builder"
# Only labels that the build itself sets are repeated. A user's own, like a model's arguments, may name anything.
_SETTINGS = (
    *(f"vllm-images.{name}" for name in ("device", "target", "modified", "warmed-on")),
    *(option.label for option in OPTIONS if option.label.startswith("vllm-images.")),
)


def _named(name: str, uri: object = None, **digests: str) -> dict[str, Any]:
    fields = {"name": name, "uri": uri and str(uri), "digest": {kind: v for kind, v in digests.items() if v}}
    return {key: value for key, value in fields.items() if value}


def _from_labels(labels: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Anyone may have set these, so only a well-formed value is repeated."""
    if base.REFERENCE.fullmatch(name := labels.get(base.NAME_LABEL, "")):
        digest = re.fullmatch(base.DIGEST, labels.get(base.DIGEST_LABEL, ""))
        yield _named("base", f"oci://{name}", sha256=digest[0].removeprefix("sha256:") if digest else "")
    address, revision = (
        repository.web_address(labels.get(repository.SOURCE, "")),
        labels.get(repository.REVISION, ""),
    )
    commit = revision if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", revision) else ""
    if address or commit:
        source = _named("source", address and f"git+{address}", gitCommit=commit)
        yield source | ({"annotations": {"dirty": True}} if revision.endswith(repository.DIRTY) else {})


def _inputs(inventory: Inventory) -> Iterator[dict[str, Any]]:
    for folder, files in (("lock", inventory.lock_files), ("installed", inventory.receipts)):
        yield from (_named(f"{folder}/{name}", sha256=digest) for name, digest in sorted(files.items()))
    for name, digest in inventory.patches.items():
        yield _named(f"patches/{name}", sha256=digest.removeprefix("sha256:"))
    for model in inventory.models:
        yield _named(model.role, model.purl, sha256=model.sha256, gitCommit=model.commit)


def predicate(inventory: Inventory) -> dict[str, Any]:
    labels = labels_of(inventory.details)
    settings = {name.removeprefix("vllm-images."): labels[name] for name in _SETTINGS if labels.get(name)}
    version = labels.get("vllm-images.version")
    builder = {"id": BUILDER, "version": {"vllm-images": version}} if version else {"id": UNKNOWN_BUILDER}
    return {
        "buildDefinition": {
            "buildType": BUILD_TYPE,
            "externalParameters": settings,
            "resolvedDependencies": [*_from_labels(labels), *_inputs(inventory)],
        },
        "runDetails": {"builder": builder},
    }
