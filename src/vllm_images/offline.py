"""The folder that `vllm-images fetch` writes and `build --offline` reads."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_images import ui
from vllm_images.engine import Engine
from vllm_images.image_file import base_key
from vllm_images.model import Model, each_adapter
from vllm_tools.common.model.lock import read_lock
from vllm_tools.spec.debian import wanted_packages
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import parse_json, read_bytes
from vllm_tools.spec.wheels import sha256

if TYPE_CHECKING:
    from vllm_images.build.request import Request

FORMAT = 1
MANIFEST = "manifest.json"
BASE = "base.tar"
PARTS = (BASE, "debian", "locks", "wheels")
MODEL, ADAPTERS = "model", "adapters"
FIELDS = {
    **dict.fromkeys(("base", "device", "platform", "release", "sources"), str),
    **dict.fromkeys(("extras", "targets"), list),
    "created": int,
    "files": dict,
}


def _fetched(model: Model, folder: Path) -> Model:
    """A model or an adapter from the Hub, with `folder` as its own if that holds it."""
    locked = None if model.folder else read_lock(folder)
    is_there = model.fits(locked) and model.locked in (None, locked)
    return replace(model, folder=folder, locked=locked) if is_there else model


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read_manifest(self) -> dict[str, Any] | None:
        """None if it is missing or damaged."""
        try:
            manifest: dict[str, Any] = parse_json(read_bytes(self.path / MANIFEST, "bad-offline-folder"))
            version = manifest["format"]
        except (OSError, ValueError, LookupError, TypeError):
            return None
        if isinstance(version, int) and version > FORMAT:
            raise ToolError(
                f"{self.path} has format {version}, which this version cannot read.",
                "Update vllm-images.",
                code="lock-too-new",
            )
        whole = all(isinstance(manifest.get(key), kind) for key, kind in FIELDS.items())
        return manifest if whole and version == FORMAT else None

    @cached_property
    def manifest(self) -> dict[str, Any]:
        if manifest := self.read_manifest():
            return manifest
        raise ToolError(
            f"{self.path} is not a complete offline folder: its {MANIFEST} is missing or damaged.",
            f"Copy it again, or run `vllm-images fetch {self.path}` until it finishes; it keeps the wheels it has.",
            code="bad-offline-folder",
        )

    def seal(self, facts: dict[str, Any]) -> None:
        """Written last: a folder with a manifest is complete."""
        files = sorted(path for part in PARTS for path in (self.path / part, *(self.path / part).rglob("*")))
        hashes = {path.relative_to(self.path).as_posix(): sha256(path) for path in files if path.is_file()}
        draft = self.path / f"{MANIFEST}.part"
        draft.write_text(json.dumps({"format": FORMAT, **facts, "files": hashes}, indent=1) + "\n")
        draft.replace(self.path / MANIFEST)

    def damaged(self, parts: tuple[str, ...] = PARTS) -> list[str]:
        def is_damaged(name: str) -> bool:
            return not (self.path / name).is_file() or sha256(self.path / name) != files[name]

        files = {name: digest for name, digest in self.manifest["files"].items() if name.startswith(parts)}
        with ThreadPoolExecutor() as pool:
            return [name for name, bad in zip(files, pool.map(is_damaged, files), strict=True) if bad]

    def verify(self) -> None:
        with ui.step(f"Checking {self.path}"):
            damaged = self.damaged()
        if damaged:
            raise ToolError(
                f"These files in {self.path} are damaged or missing: {', '.join(damaged[:20])}",
                "Copy them again, or run `vllm-images fetch` on the folder, which replaces only those.",
                code="bad-offline-folder",
            )

    def complete(self, request: "Request") -> "Request":
        """Fill in the release and the sources, and refuse what the folder was not fetched for."""
        held = self.manifest
        asked = {"device": request.device, "release": request.release, "platform": request.platform}
        if request.device == "cpu" and request.sources != "auto":
            asked["sources"] = request.sources
        lacking = [f"{key} {value}" for key, value in asked.items() if value and value != held[key]]
        lacking += [
            f"target {name}" for name in request.targets if name not in (*held["targets"], "vllm-wheel")
        ]
        lacking += [f"extra {name}" for name in request.extras if name not in held["extras"]]
        debian = wanted_packages(" ".join(request.apt))
        lacking += [f"Debian's {name}" for name in debian if name not in held.get("debian_packages", [])]
        if request.image_file and not self._holds(request.image_file.lock / held["release"]):
            lacking.append(f"the present {request.image_file.lock}")
        locked_base = base_key.pinned(request.image_file) if request.image_file else None
        if locked_base and locked_base.partition("@")[2] != held.get("base_image", "").partition("@")[2]:
            lacking.append(f"the base {locked_base}")
        if request.flashinfer_kernels:
            lacking.append("FlashInfer's kernels")
        if model := request.model:
            model = each_adapter(model, lambda name, adapter: _fetched(adapter, self.path / ADAPTERS / name))
            model = _fetched(model, self.path / MODEL)
            lacking += [
                f"the {'adapter' if each.is_adapter else 'model'} {each.name}" for each in model.downloads
            ]
        if lacking:
            raise ToolError(
                f"{self.path} holds vLLM {held['release']} for {held['device']} from {held['sources']} sources, "
                f"and was not fetched for {', '.join(lacking)}.",
                "Give `fetch` and `build` the same options. Other wheels can go in --wheelhouse.",
                code="bad-offline-folder",
            )
        return replace(
            request, release=held["release"], sources=held["sources"], platform=held["platform"], model=model
        )

    def _holds(self, locks: Path) -> bool:
        files = {f"locks/{path.relative_to(locks.parent).as_posix()}": path for path in locks.rglob("*.txt")}
        return bool(files) and all(
            self.manifest["files"].get(name) == sha256(path) for name, path in files.items()
        )

    @property
    def base_context(self) -> str:
        return f"docker-image://{self.manifest['base']}"

    @property
    def build_arguments(self) -> dict[str, str]:
        return {"SOURCE_DATE_EPOCH": str(self.manifest["created"])}

    def load_base(self, engine: Engine) -> str:
        if not engine.inspect_image(self.manifest["base"]):
            engine.run("load", "--input", str(self.path / BASE))
        return self.base_context
