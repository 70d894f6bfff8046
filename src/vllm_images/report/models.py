"""The model and the LoRA adapters that an image holds, as the SBOM and the provenance name them."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from packageurl import PackageURL

from vllm_images.model import in_details
from vllm_tools.common.model import FOLDER, adapters, split_name


@dataclass(frozen=True)
class HeldModel:
    role: str
    """`model`, or `adapters/NAME`."""
    name: str
    commit: str
    """Empty for a folder's files, and for a download that no lock has fixed."""
    sha256: str
    """Of its SHA256SUMS, which has the hash of each file."""
    licences: list[str]

    @property
    def purl(self) -> PackageURL | None:
        owner, _, name = self.name.rpartition("/")
        return PackageURL("huggingface", owner or None, name, self.commit) if self.commit else None


def held(details: dict[str, Any], folders: dict[str, dict[str, Any]], record: str) -> list[HeldModel]:
    """`folders` is what the collector found, by path, and `record` is the text of the adapters' record."""
    sources = {}
    if FOLDER in folders and (model := in_details(details)):
        sources[FOLDER] = ("model", model.name)
    for name, adapter in adapters.parse_record(record).items():
        sources[adapter.path] = (f"adapters/{name}", adapter.source or name)
    found = []
    for path, (role, source) in sources.items():
        name, revision = split_name(source)
        commit = revision if re.fullmatch(r"[0-9a-f]{40}", revision) else ""
        # A plain build takes any text as MODEL, and a path of the builder's must not be passed on.
        shown = PurePosixPath(name).name if name.startswith(("/", ".", "~")) else name
        found += [HeldModel(role, shown, commit, **folders[path])] if path in folders else []
    return found
