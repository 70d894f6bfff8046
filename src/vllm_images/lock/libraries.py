"""Raises cuBLAS and NCCL above torch's pins, as vLLM's own CUDA image does."""

import re
from collections.abc import Collection, Mapping

from packaging.requirements import Requirement
from packaging.version import Version

from vllm_tools.spec.libraries import ARGUMENTS, FIXED, PINNED_BY
from vllm_tools.spec.requirements import Entry

from .model import Pins, versions
from .tree import DOCKERFILE, Tree


def raised(tree: Tree, of_torch: Pins) -> dict[str, str]:
    """The least version of each library that is too old in this resolution of torch alone."""
    declared = {pattern: tree.docker_version(argument) for argument, pattern in ARGUMENTS.items()}
    found = {}
    for name, pinned in versions(of_torch).items():
        wanted = [
            FIXED.get(name),
            *(each for pattern, each in declared.items() if re.fullmatch(pattern, name)),
        ]
        if (least := max([pinned, *filter(None, wanted)], key=Version)) != pinned:
            found[name] = least
    return found


def entries(least: Mapping[str, str]) -> list[Entry]:
    """The requirements that take the place of torch's pins."""
    return [
        Entry(
            Requirement(f"{name}>={version}"),
            frozenset(),
            "the fix for wrong products on Blackwell"
            if FIXED.get(name) == version
            else f"vLLM's {DOCKERFILE}",
        )
        for name, version in least.items()
    ]


def cut(names: Collection[str]) -> dict[str, list[str]]:
    return dict.fromkeys(PINNED_BY, sorted(names)) if names else {}


def preferred(
    least: Mapping[str, str], earlier: Mapping[str, str], free: Collection[str] = ()
) -> dict[str, str]:
    """A library goes beyond vLLM's version only where the user has upgraded it by name."""
    return {
        name: max(version, earlier.get(name, version), key=Version)
        for name, version in least.items()
        if name not in free
    }
