"""Wheels and sdists as files: their names, their hashes, and which of them an image can install."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from vllm_tools.spec.platform import GLIBC_MINOR, PYTHON
from vllm_tools.spec.requirements import Pin


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_name(url: str) -> str:
    return Path(unquote(urlsplit(url).path)).name


def pip_wheel() -> list[str]:
    """Debian's copy of pip, which runs straight from its wheel. It is in every image, and not on every host."""
    return list(map(str, Path("/usr/share/python-wheels").glob("pip-*.whl")))


@cache
def _ranks(arch: str) -> dict[tags.Tag, int]:
    names = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)]
    platforms = [
        f"{name}_{arch}" for name in (*names, "manylinux2014", "manylinux2010", "manylinux1", "linux")
    ]
    interpreter = "cp{}{}".format(*PYTHON)
    supported = [
        *tags.cpython_tags(PYTHON, [interpreter], platforms),
        *tags.compatible_tags(PYTHON, interpreter, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(supported)}


def fit(filename: str, arch: str) -> int | None:
    """How well a wheel suits the image: lower is better, and None means that it cannot be installed."""
    try:
        offered = parse_wheel_filename(filename)[3]
    except InvalidWheelFilename:
        return None
    return min((_ranks(arch)[tag] for tag in offered if tag in _ranks(arch)), default=None)


def _is_of(filename: str, name: str, version: Version) -> bool:
    """A lock has the version's normal form, and an sdist's name need not: 2024.1.5 may be 2024.01.05 there."""
    parse = parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename
    try:
        return parse(filename)[:2] == (name, version)
    except ValueError:
        return False


def usable_files(filenames: Iterable[str], name: str, version: str, arch: str) -> list[str]:
    """The wheels of one version from the best fit down, and then its sdist."""
    wanted = Version(version)
    own = [each for each in filenames if _is_of(each, name, wanted)]
    wheels = sorted((rank, each) for each in own if (rank := fit(each, arch)) is not None)
    return [*(each for _, each in wheels), *(each for each in own if not each.endswith(".whl"))]


def wheel_pin(path: Path) -> Pin:
    name, version, *_ = parse_wheel_filename(path.name)
    return Pin(name, str(version), (sha256(path),))
