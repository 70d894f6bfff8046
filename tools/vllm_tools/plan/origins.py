"""The part of a target's plan.json that says where its contents came from, for the SBOM and the provenance."""

import hashlib
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from vllm_tools.plan.additions import RECORD, read_text
from vllm_tools.plan.choices import Choices
from vllm_tools.plan.steps import REQUIREMENTS
from vllm_tools.spec.changes import FROM_IMAGE_FILE
from vllm_tools.spec.extras import lock_groups
from vllm_tools.spec.facts import normalise
from vllm_tools.spec.requirements import read_lock

_LATER = {"vllm-test": ["test"], "vllm-dev": ["test", "dev"]}


def _digest(path: Path) -> str:
    """Of the text as `lock` wrote it, whatever line ends the checkout has."""
    return hashlib.sha256(read_text(path).replace("\r\n", "\n").encode()).hexdigest()


def _private(choices: Choices, target: str) -> set[str]:
    """A file that stands for vLLM or a locked package is a build of that project, and has its advisories."""
    own = {name for name, local in choices.additions.local.items() if not local.replaces}
    by_url = {normalise(each.name) for each in map(Requirement, choices.requirements) if each.url}
    wheels = {*choices.wheelhouse, *by_url} - {"vllm", "triton"}
    for path in choices.lock_folder.glob("*.txt") if wheels else ():
        wheels -= read_lock(path, choices.arch).keys()
    return own | wheels | ({"vllm-test-utils"} if target in _LATER else set())


def origins(choices: Choices, target: str) -> dict[str, Any]:
    folder = choices.lock_folder
    groups = ["runtime", *lock_groups(choices.extras), *_LATER.get(target, [])]
    files = [folder / name for name in (RECORD, FROM_IMAGE_FILE, *(f"{group}.txt" for group in groups))]
    files += [folder.parent / "release.json", *folder.glob("build/*.txt")]
    return {
        "lock": {
            path.relative_to(folder.parents[1]).as_posix(): _digest(path)
            for path in sorted(files)
            if path.is_file()
        },
        "private": sorted(_private(choices, target)),
        "uv": read_lock(REQUIREMENTS / "uv.txt", choices.arch)["uv"].version,
    }
