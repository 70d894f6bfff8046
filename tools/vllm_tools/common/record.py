"""Reads and rewrites an installed distribution's RECORD."""

import base64
import csv
import hashlib
import os
import re
import sys
from pathlib import Path

from vllm_tools.common import VENV

SITE = VENV / f"lib/python3.{sys.version_info.minor}/site-packages"


def row_for(name: str, content: bytes) -> list[str]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return [name, f"sha256={digest}", str(len(content))]


class Record:
    def __init__(self, dist_info: Path) -> None:
        self.dist_info = dist_info
        self.site = dist_info.parent
        self.name = re.sub(r"[-_.]+", "-", dist_info.stem.rpartition("-")[0]).lower()
        with (dist_info / "RECORD").open(newline="", encoding="utf-8") as file:
            self.rows = {row[0]: row for row in csv.reader(file) if row}

    def paths(self) -> list[Path]:
        return [Path(os.path.normpath(self.site / name)) for name in self.rows]

    def remove(self, name: str) -> None:
        # Another distribution may have owned, and removed, the same path.
        (self.site / name).unlink(missing_ok=True)
        del self.rows[name]

    def update(self, name: str) -> None:
        self.rows[name] = row_for(name, (self.site / name).read_bytes())

    def save(self) -> None:
        with (self.dist_info / "RECORD").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(sorted(self.rows.values()))
