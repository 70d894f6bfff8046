"""The environment under check: its distributions, and what the image says they should be."""

import csv
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import NamedTuple

from vllm_tools.image.verify.gate import interpreter
from vllm_tools.spec.changes import Change, read_changes
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import IMAGE_JSON, LOCK_FOLDER, Facts, normalise, read_facts
from vllm_tools.spec.requirements import Pin, read_image_lock


class Row(NamedTuple):
    """One line of a RECORD. `digest` is `algorithm=value`, or empty."""

    path: str
    digest: str
    size: int


@dataclass(eq=False)
class Distribution:
    name: str
    version: str
    requires: list[str]
    info: Path

    @classmethod
    def read(cls, info: Path) -> "Distribution":
        """Damaged metadata gives way to the folder's name; the file check reports the damage."""
        name, _, rest = info.stem.partition("-")
        source = PathDistribution(info)
        try:
            metadata = source.metadata.json
            return cls(
                normalise(str(metadata["name"])), str(metadata["version"]), source.requires or [], info
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls(normalise(name), rest.partition("-")[0], [], info)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def site(self) -> Path:
        return self.info.parent

    @property
    def local(self) -> str:
        """The `cpu` of `2.9.0+cpu`."""
        return self.version.partition("+")[2]

    @cached_property
    def record(self) -> list[Row] | None:
        """None where there is no RECORD, or none that can be read."""
        try:
            with (self.info / "RECORD").open(encoding="utf-8", newline="") as stream:
                rows = [
                    Row(path, digest.rstrip("="), int(size or 0))
                    for path, digest, size in filter(None, csv.reader(stream))
                ]
        except (OSError, ValueError, csv.Error):
            return None
        return rows or None

    def owns(self, prefix: str) -> bool:
        return any(row.path.startswith(prefix) for row in self.record or [])


class Environment:
    def __init__(
        self,
        search_path: Sequence[Path],
        image_json: Path = IMAGE_JSON,
        lock_folder: Path = LOCK_FOLDER,
        waivers: Sequence[str] = (),
        prefix: Path | None = None,
    ) -> None:
        """With `prefix`, this is the running Python's environment. Without it, only the folders count."""
        self.prefix = prefix
        self.search_path = search_path
        self.image_json = image_json
        self.waivers = waivers
        self.facts: Facts | None = None
        self.lock: list[Pin] | None = None
        self.changes: dict[str, Change] = {}
        self.unreadable: list[ToolError] = []
        try:
            self.facts = read_facts(image_json)
        except ToolError as error:
            self.unreadable.append(error)
        try:
            if self.facts or lock_folder.is_dir():
                self.lock = read_image_lock(lock_folder)
                self.changes = read_changes(lock_folder)
        except ToolError as error:
            self.unreadable.append(error)
        # Our images install into one environment. What lies elsewhere on the path can only shadow it.
        if prefix and self.facts:
            search_path = [path for path in search_path if path.resolve().is_relative_to(prefix.resolve())]
        self.distributions = list(_find_distributions(search_path))
        self.installed = {dist.name: dist for dist in reversed(self.distributions)}  # The first one wins.

    @classmethod
    def current(cls, image_json: Path = IMAGE_JSON, lock_folder: Path = LOCK_FOLDER) -> "Environment":
        globs = (glob.strip() for glob in os.environ.get("GATE_WAIVE", "").split(","))
        try:
            search_path, _ = interpreter.ask()
        except ToolError:  # The import check reports it.
            search_path = [Path(entry) for entry in sys.path if entry]
        return cls(search_path, image_json, lock_folder, list(filter(None, globs)), Path(sys.prefix))

    def find_modules(self, names: Sequence[str]) -> dict[str, interpreter.Module]:
        """Those of the top-level modules that can be imported."""
        if self.prefix:
            return interpreter.ask(names)[1]
        return {name: module for name in names if (module := interpreter.find_in(name, self.search_path))}

    @property
    def arch(self) -> str:
        return self.facts.arch if self.facts else platform.machine()

    @property
    def device(self) -> str | None:
        return self.facts.device if self.facts else self.vllm_device

    @property
    def vllm_device(self) -> str | None:
        """vLLM's version tells: only its CUDA builds go without a label."""
        if not (vllm := self.installed.get("vllm")):
            return None
        labels = vllm.local.split(".")
        if "cpu" in labels:
            return "cpu"
        others = ("rocm", "xpu", "tpu", "hpu", "gaudi", "neuron", "empty")
        return None if any(label.startswith(others) for label in labels) else "cuda"


def _find_distributions(search_path: Sequence[Path]) -> Iterator[Distribution]:
    # Other folders on the path hold vendored copies (setuptools, ray) and checkouts, not installs.
    sites = (path.resolve() for path in search_path if path.name in ("site-packages", "dist-packages"))
    for site in dict.fromkeys(sites):
        for pattern in ("*.dist-info", "*.egg-info"):
            yield from map(Distribution.read, sorted(site.glob(pattern)))
