"""The model that an image holds, as the SBOM and the provenance name it."""

import re
from dataclasses import dataclass
from typing import Any

from packageurl import PackageURL

from vllm_images.model import in_details
from vllm_tools.common.model import FOLDER, split_name


@dataclass(frozen=True)
class HeldModel:
    role: str
    name: str
    commit: str
    """Empty for a folder's files, and for a download that no lock has fixed."""
    sha256: str
    """Of its SHA256SUMS, which has the hash of each file."""

    @property
    def purl(self) -> PackageURL | None:
        owner, _, name = self.name.rpartition("/")
        return PackageURL("huggingface", owner or None, name, self.commit) if self.commit else None


def held(details: dict[str, Any], folders: dict[str, dict[str, str]]) -> list[HeldModel]:
    """`folders` is what the collector found, by path."""
    if FOLDER not in folders or not (model := in_details(details)):
        return []
    name, revision = split_name(model.name)
    commit = revision if re.fullmatch(r"[0-9a-f]{40}", revision) else ""
    return [HeldModel("model", name, commit, **folders[FOLDER])]
