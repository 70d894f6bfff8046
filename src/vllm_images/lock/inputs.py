"""What goes into a resolution: vLLM's requirement files, joined with those in requirements/inputs."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from vllm_images import paths
from vllm_tools.spec.devices import DEVICES, TORCH_FAMILY
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import ARCHES
from vllm_tools.spec.requirements import Entry, read
from vllm_tools.spec.wheels import file_name

from .model import GROUPS, ON_TOP, VLLM_EXTRAS, public
from .tree import Tree

CONNECTORS = "kv_connectors.txt"


def folder() -> Path:
    return paths.CONTEXT / "requirements/inputs"


@dataclass(frozen=True)
class LeftOut:
    name: str
    reason: str
    devices: tuple[str, ...] = tuple(DEVICES)
    arches: tuple[str, ...] = ARCHES
    releases: str = ""
    kept_in: tuple[str, ...] = ()

    def applies_to(self, device: str, arch: str) -> bool:
        return device in self.devices and arch in self.arches


def _toml(name: str) -> dict[str, Any]:
    try:
        return tomllib.loads((folder() / name).read_text("utf-8-sig"))
    except ValueError as error:
        raise ToolError(f"{folder() / name} is not valid TOML: {error}.", "Correct the file.") from None


def left_out(release: str) -> list[LeftOut]:
    try:
        rules = [LeftOut(canonicalize_name(name), **keys) for name, keys in _toml("left-out.toml").items()]
        return [rule for rule in rules if SpecifierSet(rule.releases).contains(release, prereleases=True)]
    except (TypeError, ValueError) as error:
        raise ToolError(
            f"{folder() / 'left-out.toml'} has a bad rule: {error}.",
            "Give each rule a reason, and only the keys that the top of the file describes.",
        ) from None


def from_pypi(entry: Entry) -> str:
    """The requirement as PyPI can meet it: the +cpu wheels are put back after the resolution."""
    if entry.requirement.url:
        raise ToolError(
            f"vLLM's requirements name {entry.name} by URL, and a lock holds only what the index serves.",
            f"Require {entry.name} by version, or remove the line and supply its wheel with --wheelhouse.",
        )
    if entry.name in TORCH_FAMILY and entry.pinned:
        return f"{entry.name}=={public(entry.pinned)}"
    return str(entry.requirement)


def own_entries(device: str, group: str) -> list[Entry]:
    """What this project adds to vLLM's requirements for one lock file."""
    ours = {f"requirements/inputs/{file.name}": file.read_bytes() for file in folder().glob("*.in")}
    names = (f"requirements/inputs/{group}{suffix}.in" for suffix in (f"-{device}", ""))
    return [entry for name in names if name in ours for entry in read(ours, name)]


def vllm_entries(tree: Tree, device: str, group: str) -> list[Entry]:
    if group == "runtime":
        found = [entry for entry in tree.entries(f"{device}.txt") if not _is_triton_cpu(entry)]
    elif group == "test":
        found = tree.entries("test/cuda.in")
    elif (extra := group.removeprefix("extra-")) in VLLM_EXTRAS:
        where = f"setup.py, extra {extra},"
        found = [Entry(Requirement(text), frozenset(), where) for text in tree.extra(extra)]
    else:
        found = []
    return [replace(entry, where=f"vLLM's {entry.where}") for entry in found]


class Unavailable(Exception):
    """Says why a release cannot have an extra."""


def connector_entries(tree: Tree, group: str) -> list[Entry]:
    """vLLM's ranges for the KV connectors of one lock file, on the packages that are installed for them."""
    wanted = ON_TOP[group].connectors if group in ON_TOP else {}
    if not wanted:
        return []
    listed = tree.entries(CONNECTORS) if f"requirements/{CONNECTORS}" in tree.files else []
    if not (found := [entry for entry in listed if entry.name in wanted]):
        raise Unavailable(f"vLLM's requirements/{CONNECTORS} does not name {' or '.join(wanted)}.")

    def renamed(entry: Entry) -> Entry:
        pin = f"{entry.name}=={entry.pinned}"
        requirement = Requirement(_toml("substitutes.toml").get(pin, str(entry.requirement)))
        requirement.name = wanted[entry.name]
        return Entry(requirement, entry.hashes, f"vLLM's {entry.where}")

    return list(map(renamed, found))


def entries(tree: Tree, device: str, arch: str) -> dict[str, list[Entry]]:
    """The direct requirements of each lock file."""
    found = {group: own_entries(device, group) + vllm_entries(tree, device, group) for group in GROUPS}
    return {group: [entry for entry in found[group] if entry.applies_to(arch)] for group in GROUPS}


def _is_triton_cpu(entry: Entry) -> bool:
    return entry.name == "triton" and entry.requirement.url is not None


def triton_cpu(tree: Tree) -> dict[str, object]:
    """The `triton_cpu` record of release.json. Its URL is empty for a release that names no such wheel."""
    for entry in tree.entries("cpu.txt"):
        url = entry.requirement.url
        if url and _is_triton_cpu(entry) and entry.applies_to("x86_64"):
            filename = file_name(url)
            try:
                version = parse_wheel_filename(filename)[1]
            except ValueError:
                break
            return {
                "version": str(version),
                "url": url,
                "sha256": _toml("triton-cpu.toml").get(filename),
                "required": tree.requires_triton_cpu(),
            }
    return {"version": "", "url": "", "sha256": None, "required": tree.requires_triton_cpu(named=False)}
