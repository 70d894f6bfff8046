"""Lets pip and uv change vLLM's environment and those on top of it, apart from the protected packages."""

import os
from pathlib import Path
from typing import NamedTuple

from vllm_tools.image.install.protection import Protection, note
from vllm_tools.image.start.on_top import is_on_top
from vllm_tools.spec import protected
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import IMAGE_JSON, LOCK_FOLDER, normalise, read_facts

# The image's HOME and /cache belong to the user who serves, so root's downloads go where Dockerfiles mount a cache.
ROOT_CACHE = "/root/.cache"


class Target(NamedTuple):
    """vLLM's environment in the file system that starts at `root`, or an environment on top of it."""

    root: Path
    on_top: Path | None = None

    @property
    def venv(self) -> Path:
        return self.root / "opt/venv"

    @property
    def site(self) -> Path:
        """Where packages are installed."""
        return next((self.on_top or self.venv).glob("lib/python3.*/site-packages"))

    @property
    def infos(self) -> dict[str, Path]:
        """The metadata folder of each package that this environment's Python finds."""
        own = {normalise(info.stem.partition("-")[0]): info for info in self.site.glob("*.dist-info")}
        return Target(self.root).infos | own if self.on_top else own

    @property
    def versions(self) -> dict[str, str]:
        """The format of installed packages puts the name and the version in the folder's name."""
        return {name: info.stem.partition("-")[2] for name, info in self.infos.items()}

    @property
    def lock(self) -> Path:
        return self.root / LOCK_FOLDER.relative_to("/")

    @property
    def image_json(self) -> Path:
        return self.root / IMAGE_JSON.relative_to("/")

    def contains(self, path: str | Path) -> bool:
        return Path(path).resolve().is_relative_to(self.venv.resolve())

    def at(self, folder: str | Path) -> "Target | None":
        """The environment in this folder, if it is guarded."""
        if self.contains(folder):
            return self
        return Target(self.root, Path(folder).absolute()) if is_on_top(str(folder), str(self.venv)) else None

    def refuse_clearing(self, command: str, *folders: str | Path) -> None:
        cleared = any(self.venv.resolve().is_relative_to(Path(folder).resolve()) for folder in folders)
        if cleared and "*" not in self.protection().lifted:
            raise ToolError(
                f"`{command}` would replace vLLM's environment, {self.venv}, protected packages included",
                "leave this step out, or choose another folder, in which --system-site-packages shows the image's "
                f"packages; or set {protected.SWITCH}=all for this command, which removes vLLM",
            )

    def note_unrecorded(self, before: dict[str, str]) -> None:
        if not self.on_top and self.versions != before:
            note(
                "run `vllm-add --record` after your last change, so that vllm-gate and vllm-doctor accept it"
            )

    def protection(self) -> Protection:
        if not (facts := read_facts(path := self.image_json)):
            raise ToolError(f"{path} is missing, so the protected packages are unknown", "rebuild the image")
        return Protection(facts, self.versions)


def make_files_readable() -> None:
    """Root installs the files, and another user imports them."""
    os.umask(0o022)
