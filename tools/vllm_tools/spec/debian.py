"""Debian's packages: those that requirements/debian lists, and those that are installed."""

import subprocess
from pathlib import Path


def listed_packages(path: Path) -> dict[str, bool]:
    """Each package, and whether a build goes on without it when an older offline folder lacks it."""
    rows = (line.partition("#") for line in path.read_text().splitlines())
    return {name.strip(): note.startswith(" optional") for name, _, note in rows if name.strip()}


def installed_packages() -> set[str]:
    command = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package}\n"]
    rows = (line.split() for line in subprocess.check_output(command, text=True).splitlines())
    return {name for status, name in rows if status == "installed"}
