"""Turns a pylock.toml into the lines of a requirements file, for this machine.

uv installs such a file as it stands: it takes no constraints or exclusions with one.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.tags import sys_tags
from packaging.utils import canonicalize_name, parse_wheel_filename

from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import parse_toml

_SELECTION = re.compile(r"""["']([^"']*)["']\s+(not\s+)?in\s+(extras|dependency_groups)\b""")


class Locked(NamedTuple):
    name: str
    version: str  # Empty for a folder or a checkout.
    line: str


def read(text: str, path: Path, folder: Path) -> list[Locked]:
    """The packages of the default groups, with no extras. `folder` is where relative paths start."""
    try:
        return list(_packages(parse_toml(text), folder))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"an entry has no `{error.args[0]}`" if isinstance(error, KeyError) else error
        raise ToolError(
            f"cannot read {path} as a pylock.toml: {cause}",
            "export it again for Linux and this image's Python, such as with `uv export -o pylock.toml`",
        ) from None


def _packages(lock: dict[str, Any], folder: Path) -> Iterator[Locked]:
    if lock["lock-version"].partition(".")[0] != "1":
        raise ValueError(f"it has lock-version {lock['lock-version']}, and this program reads version 1")
    for package in lock.get("packages", []):
        if _applies(package.get("marker"), lock.get("default-groups", [])):
            name = canonicalize_name(package["name"], validate=True)
            yield Locked(name, package.get("version", ""), f"{name} @ {_source(package, folder)}")


def _applies(marker: str | None, groups: list[str]) -> bool:
    def decided(match: re.Match[str]) -> str:
        """`packaging` knows these two variables only from version 25."""
        selected = match[3] == "dependency_groups" and match[1] in groups
        return 'os_name != ""' if selected != bool(match[2]) else 'os_name == ""'

    return marker is None or Marker(_SELECTION.sub(decided, marker)).evaluate()


def _source(package: dict[str, Any], folder: Path) -> str:
    if vcs := package.get("vcs"):
        return f"{vcs['type']}+{_url(vcs, folder)}@{vcs['commit-id']}{_subdirectory(vcs)}"
    if directory := package.get("directory"):
        return _url(directory, folder) + _subdirectory(directory)
    file = _best_wheel(package.get("wheels", []), folder) or package.get("sdist") or package.get("archive")
    if not file:
        raise ValueError(f"{package['name']} has no file for this platform")
    hashes = "".join(f" --hash={algorithm}:{digest}" for algorithm, digest in file["hashes"].items())
    return _url(file, folder) + _subdirectory(file) + hashes


def _best_wheel(wheels: list[dict[str, Any]], folder: Path) -> dict[str, Any] | None:
    by_tag = {
        tag: wheel
        for wheel in wheels
        for tag in parse_wheel_filename(
            wheel.get("name") or unquote(urlsplit(_url(wheel, folder)).path).rpartition("/")[2]
        )[3]
    }
    return next((by_tag[tag] for tag in sys_tags() if tag in by_tag), None)


def _url(file: dict[str, Any], folder: Path) -> str:
    return str((folder / file["path"]).resolve().as_uri() if "path" in file else file["url"])


def _subdirectory(file: dict[str, Any]) -> str:
    return f"#subdirectory={file['subdirectory']}" if "subdirectory" in file else ""
