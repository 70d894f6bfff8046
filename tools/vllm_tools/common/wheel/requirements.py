"""What a vLLM source tree requires, in a form that a published wheel may carry."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import applies, read_file
from vllm_tools.spec.wheels import file_name

# vLLM lists these for its own images, and leaves them out of its wheel: they are not on PyPI.
NOT_IN_METADATA = {"flashinfer-cubin", "flashinfer-jit-cache"}


def without_url(requirement: Requirement) -> Requirement:
    """uv refuses a wheel from an index if its metadata holds a URL. Only triton-cpu's has a version to stand for it."""
    if not requirement.url:
        return requirement
    name = file_name(requirement.url)
    if requirement.name != "triton" or not name.endswith(".whl"):
        raise ToolError(
            f"vLLM would depend on {requirement.name} by URL, which makes its wheel uninstallable with uv",
            f"require {requirement.name} by version, and put its wheel in the wheelhouse",
            code="url-dependency",
        )
    requirement.specifier = SpecifierSet(f"~={parse_wheel_filename(name)[1].base_version}")
    requirement.url = None
    return requirement


def source_requirements(tree: Path, device: str) -> list[Requirement]:
    found = (entry.requirement for entry in read_file(tree / "requirements" / f"{device}.txt"))
    return [without_url(each) for each in found if canonicalize_name(each.name) not in NOT_IN_METADATA]


def link_to_torch(requirements: list[Requirement], version: str) -> list[Requirement]:
    """Compiled kernels work only with the torch that they were linked with."""
    return [Requirement(f"torch=={version}"), *(each for each in requirements if each.name != "torch")]


def check_lock_meets(requirements: list[Requirement], plan: Mapping[str, Any]) -> None:
    unmet = []
    for requirement in requirements:
        name = canonicalize_name(requirement.name)
        if name in (*plan["left_out"], *plan.get("overridden", ())) or not applies(requirement, plan["arch"]):
            continue
        # Which build of a version is installed is the sources' business: torch==X+cpu is met by PyPI's X.
        wanted = SpecifierSet(re.sub(r"\+\w+", "", str(requirement.specifier)))
        locked = plan["runtime"].get(name)
        if locked is None or not wanted.contains(Version(locked), prereleases=True):
            unmet.append(f"{name}{wanted} (locked: {locked or 'none'})")
    if unmet:
        raise ToolError(
            f"the lock of {plan['release']} does not meet this source's requirements: {', '.join(unmet)}",
            f"run: vllm-images lock {plan['release']} --source DIR (a checkout with your changes)",
            code="lock-unmet",
        )
