"""Lets pip and uv change vLLM's environment, apart from its protected packages."""

import os
from pathlib import Path
from typing import NamedTuple

from vllm_tools.image.install.protection import Protection, installed_versions, note
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import IMAGE_JSON, LOCK_FOLDER, read_facts

# The image's HOME and /cache belong to the user who serves, so root's downloads go where Dockerfiles mount a cache.
ROOT_CACHE = "/root/.cache"


class Target(NamedTuple):
    """vLLM's environment, in the file system that starts at `root`."""

    root: Path

    @property
    def venv(self) -> Path:
        return self.root / "opt/venv"

    @property
    def site(self) -> Path:
        return next(self.venv.glob("lib/python3.*/site-packages"))

    @property
    def lock(self) -> Path:
        return self.root / LOCK_FOLDER.relative_to("/")

    @property
    def image_json(self) -> Path:
        return self.root / IMAGE_JSON.relative_to("/")

    def contains(self, path: str | Path) -> bool:
        return Path(path).resolve().is_relative_to(self.venv.resolve())

    def protection(self) -> Protection:
        if not (facts := read_facts(path := self.image_json)):
            raise ToolError(f"{path} is missing, so the protected packages are unknown", "rebuild the image")
        return Protection(facts, installed_versions(self.site))


def make_files_readable() -> None:
    """Root installs the files, and another user imports them."""
    os.umask(0o022)


def note_unrecorded() -> None:
    note("run `vllm-add --record` after your last change, so that vllm-gate and vllm-doctor accept it")
