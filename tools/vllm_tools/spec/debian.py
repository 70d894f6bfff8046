"""Debian's packages: those that requirements/debian lists, and those that are installed."""

import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_tools.spec.errors import ToolError

_WANTED = re.compile(r"([a-z0-9][a-z0-9+.-]*[a-z0-9+])(?:>=(\d[\w.+:~-]{0,200}))?", re.ASCII)


class Installed(NamedTuple):
    version: str
    source: str


def listed_packages(path: Path) -> dict[str, bool]:
    """Each package, and whether a build goes on without it when an older offline folder lacks it."""
    rows = (line.partition("#") for line in path.read_text().splitlines())
    return {name.strip(): note.startswith(" optional") for name, _, note in rows if name.strip()}


def _order(version: str) -> list[list[tuple[list[int], int]]]:
    """A key that sorts versions as deb-version(7) says, on a host that may have no dpkg."""

    def weight(character: str) -> int:
        return -1 if character == "~" else ord(character) + (0 if character.isalpha() else 256)

    epoch, rest = version.split(":", 1) if ":" in version else ("", version)
    upstream, revision = rest.rsplit("-", 1) if "-" in rest else (rest, "")
    return [
        [
            ([*map(weight, text), 0], int(digits or 0))
            for text, digits in re.findall(r"(\D*)(\d*)", part or "0")
        ]
        for part in (epoch, upstream, revision)
    ]


def wanted_packages(text: str) -> dict[str, str]:
    """The APT argument: each package, with the highest of its minimum versions or an empty one."""
    wanted: dict[str, str] = {}
    for word in re.sub(r"\s*>=\s*", ">=", text).replace(",", " ").split():
        if not (match := _WANTED.fullmatch(word)):
            raise ToolError(
                f"{word!r} is not a Debian package with an optional minimum version",
                "write NAME or NAME>=VERSION. Debian keeps only the newest version, so none can be held",
                code="bad-option",
            )
        wanted[match[1]] = max(filter(None, (wanted.get(match[1]), match[2])), key=_order, default="")
    return wanted


def installed() -> dict[str, Installed]:
    fields = "${db:Status-Status} ${Package} ${Version} ${source:Package}\n"
    listing = subprocess.check_output(["dpkg-query", "--show", f"--showformat={fields}"], text=True)
    rows = (line.split() for line in listing.splitlines())
    return {row[1]: Installed(*row[2:]) for row in rows if row[0] == "installed"}


def installed_packages() -> set[str]:
    return set(installed())


def lacking(wanted: Mapping[str, str], archives: Iterable[Path] = ()) -> dict[str, str]:
    """The packages that are absent or below their minimum, each with its installed version or an empty one.

    `archives` are .deb files that count as installed.
    """
    versions = {name: package.version for name, package in installed().items()}
    for archive in archives:
        show = ["dpkg-deb", "--show", "--showformat=${Package} ${Version}", str(archive)]
        name, version = subprocess.check_output(show, text=True).split()
        versions[name] = version

    def is_met(name: str) -> bool:
        return name in versions and (not wanted[name] or _order(versions[name]) >= _order(wanted[name]))

    return {name: versions.get(name, "") for name in wanted if not is_met(name)}
