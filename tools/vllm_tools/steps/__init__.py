"""One module for each /step/NAME in the Dockerfiles, and the folders that they share.

A step reads the folder that the plan wrote for it. One that is not part of an image writes to OUT.
"""

import json
from pathlib import Path
from typing import Any

STEP = Path("/step")
OUT = Path("/out")
# A group's folder has its wheels and sdists, the pin of each, and its Debian packages.
FILES, PINS, DEBIAN = "files", "pins.txt", "debian"


def read_slice() -> dict[str, Any]:
    data: dict[str, Any] = json.loads((STEP / "slice.json").read_text())
    return data
