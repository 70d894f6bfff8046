"""Reads the generated locks."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from packaging.markers import default_environment
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_tools.errors import ToolError

LOCK_FORMAT = 1
PYTHON = (3, 13)


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    hashes: tuple[str, ...]
    origin: Literal["pypi", "index", "url", "wheelhouse"] = "pypi"
    url: str = ""
    """The index, the file's URL or the wheel's path, depending on `origin`."""


def image_environment(arch: str) -> dict[str, str]:
    """The marker values of an image, whichever machine is asking."""
    python = ".".join(map(str, PYTHON))
    linux = {
        "os_name": "posix",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": arch,
    }
    versions = {"python_version": python, "python_full_version": f"{python}.5", "extra": ""}
    return {key: str(value) for key, value in default_environment().items()} | linux | versions


def read_release(locks: Path, release: str) -> dict[str, Any]:
    path = locks / release / "release.json"
    if not path.is_file():
        known = ", ".join(sorted(found.parent.name for found in locks.glob("*/release.json"))) or "none"
        raise ToolError(
            f"vLLM {release} has no lock (locked releases: {known})",
            f"choose one of those, or run: vllm-images lock {release}",
        )
    data: dict[str, Any] = json.loads(path.read_bytes())
    if data["format"] > LOCK_FORMAT:
        raise ToolError(
            f"the lock of {release} has format {data['format']}, which is too new", "update vllm-images"
        )
    return data


def read_lock(path: Path, arch: str) -> dict[str, Pin]:
    pins = {}
    environment = image_environment(arch)
    text = re.sub(r"(^|\s)#.*", "", path.read_text(encoding="utf-8-sig"), flags=re.MULTILINE)
    for line in filter(str.strip, text.replace("\\\n", " ").splitlines()):
        entry, *hashes = (part.strip() for part in line.split("--hash=sha256:"))
        try:
            requirement = Requirement(entry)
            (version,) = (
                specifier.version for specifier in requirement.specifier if specifier.operator == "=="
            )
        except (InvalidRequirement, ValueError):
            hashes = []
        if not hashes:
            raise ToolError(
                f"{path.name} has an entry that is not a hashed pin: {entry.partition('@')[0]}",
                "locks are generated: restore the file, or run `vllm-images lock RELEASE`",
            )
        if requirement.marker is None or requirement.marker.evaluate(environment):
            name = canonicalize_name(requirement.name)
            pins[str(name)] = Pin(name, version, tuple(hashes))
    return pins
