"""Writes a wheel: always the same bytes for the same files, with a true RECORD and no URL dependency."""

import csv
import io
import zipfile
from collections.abc import Callable, Mapping
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement

from vllm_tools.common.record import row_for
from vllm_tools.spec.errors import ToolError

Members = Mapping[str, Callable[[], bytes]]
"""Path in the wheel, to a function that reads it: the files together are too large to hold in memory."""


def requires_dist(metadata: bytes) -> list[Requirement]:
    return [
        Requirement(line) for line in BytesHeaderParser().parsebytes(metadata).get_all("Requires-Dist", [])
    ]


def wheel_requirements(wheel: Path | io.BufferedIOBase) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(n for n in archive.namelist() if n.count("/") == 1 and n.endswith(".dist-info/METADATA"))
        return requires_dist(archive.read(name))


def _add(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    info = zipfile.ZipInfo(name)
    info.external_attr = (0o100755 if content.startswith((b"#!", b"\x7fELF")) else 0o100644) << 16
    archive.writestr(info, content, zipfile.ZIP_DEFLATED, compresslevel=1)


def write_wheel(path: Path, dist_info: str, members: Members) -> None:
    if urls := [each.name for each in requires_dist(members[f"{dist_info}/METADATA"]()) if each.url]:
        raise ToolError(
            f"{path.name} would depend on {', '.join(urls)} by URL, which makes it uninstallable with uv",
            "require it by version, and put its wheel in the wheelhouse",
            code="url-dependency",
        )
    record_name = f"{dist_info}/RECORD"
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(set(members) - {record_name}, key=lambda name: (name.startswith(dist_info), name)):
            content = members[name]()
            _add(archive, name, content)
            rows.writerow(row_for(name, content))
        rows.writerow([record_name, "", ""])
        _add(archive, record_name, record.getvalue().encode())
