"""Puts the Docker build context into the wheel, so that an installed command builds without a checkout."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ContextHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Hatch packs a source path only once, and tools/ is both importable code and context, so pack a copy.
        self.copy = Path(tempfile.mkdtemp())
        if version == "editable":
            return
        for name in ("docker", "requirements", "tools"):
            shutil.copytree(
                Path(self.root, name), self.copy / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(Path(self.root, ".dockerignore"), self.copy)
        build_data["force_include"][str(self.copy)] = "vllm_images/context"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.copy)
