"""Finds the wheels in a user's folder that fit the image."""

import zipfile
from pathlib import Path

from packaging.utils import parse_wheel_filename

from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import ARCHES, PYTHON_VERSION
from vllm_tools.spec.requirements import Pin
from vllm_tools.spec.wheels import fit, sha256

# What browsers and download tools call a file until it is complete.
_UNFINISHED = (".aria2", ".crdownload", ".download", ".opdownload", ".part", ".partial", ".whl.tmp")


def _bad(cause: str, fix: str) -> ToolError:
    return ToolError(cause, fix, code="bad-wheelhouse")


def _nested_wheels(folder: Path) -> list[str]:
    """Wheels in subfolders, which a build does not use."""
    paths = (path.relative_to(folder) for path in folder.glob("*/**/*.whl"))
    return sorted(path.as_posix() for path in paths if not any(part[0] == "." for part in path.parts))


def read_wheelhouse(folder: Path, arch: str) -> dict[str, Pin]:
    """Wheels for the other architecture are skipped, so that one folder can serve both."""
    pins: dict[str, Pin] = {}
    for path in sorted(folder.glob("[!.]*")):
        where = f"{path.name} in the wheelhouse"
        if path.name.endswith(_UNFINISHED):
            raise _bad(f"{where} is an unfinished download", "let the download finish, or remove the file")
        if not path.name.endswith((".whl", ".tar.gz", ".zip")):
            continue
        if not any(fit(path.name, each) is not None for each in ARCHES):
            raise _bad(
                f"{where} is not a wheel for CPython {PYTHON_VERSION} on Linux",
                "supply such a wheel, under the name it was published with (`+`, not `%2B`; no ` (1)`)",
            )
        if fit(path.name, arch) is None:
            continue
        if not path.exists():
            raise _bad(
                f"{where} is a link to {path.readlink()}, which is missing or outside the build's context",
                "correct the link. Plain `docker build` follows no link out of the folder: copy the wheel",
            )
        if not zipfile.is_zipfile(path):
            raise _bad(f"{where} is damaged or incomplete", "download or copy it again")
        name, version, _, _ = parse_wheel_filename(path.name)
        if name in pins:
            both = f"{Path(pins[name].url).name} and {path.name}"
            raise _bad(f"the wheelhouse has two wheels of {name}: {both}", "keep one of them")
        pins[name] = Pin(name, str(version), (sha256(path),), "wheelhouse", str(path))
    if nested := _nested_wheels(folder):
        raise _bad(
            f"the wheelhouse has wheels in subfolders, such as {nested[0]}, which a build would not use",
            "move them to its top or out of it, or name the folder that holds them",
        )
    return pins
