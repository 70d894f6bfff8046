"""Finds the wheels in a user's folder that fit the image."""

import zipfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from vllm_tools.build.index import sha256
from vllm_tools.errors import ToolError
from vllm_tools.plan.pins import PYTHON, Pin

GLIBC_MINOR = 41  # Debian 13
ARCHES = ("x86_64", "aarch64")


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


def fitting_wheels(filenames: Iterable[str], version: str, arch: str) -> list[str]:
    """The wheels of one version that the image can install, best first."""
    ranked = sorted((rank, name) for name in filenames if (rank := fit(name, arch)) is not None)
    return [name for _, name in ranked if parse_wheel_filename(name)[1] == Version(version)]


def read_wheelhouse(folder: Path, arch: str) -> dict[str, Pin]:
    """Wheels for the other architecture are passed over, so that one folder can serve both."""
    pins: dict[str, Pin] = {}
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or not path.name.endswith((".whl", ".tar.gz", ".zip")):
            continue
        if not any(fit(path.name, each) is not None for each in ARCHES):
            raise ToolError(
                f"{path.name} in the wheelhouse is not a wheel for CPython 3.13 on Linux",
                "supply such a wheel, under the name it was published with (`+`, not `%2B`; no ` (1)`)",
            )
        if fit(path.name, arch) is None:
            continue
        if not zipfile.is_zipfile(path):
            raise ToolError(
                f"{path.name} in the wheelhouse is damaged or incomplete", "download or copy it again"
            )
        name, version, _, _ = parse_wheel_filename(path.name)
        if name in pins:
            raise ToolError(
                f"the wheelhouse has two wheels of {name}: {Path(pins[name].url).name} and {path.name}",
                "keep one of them",
            )
        pins[name] = Pin(name, str(version), (sha256(path),), "wheelhouse", str(path))
    return pins
