"""The steps that fill an image. A change to a module that `install` imports rebuilds every layer."""

import json
from pathlib import Path
from typing import Any

VENV = Path("/opt/venv")
LOCK_DIR = Path("/opt/vllm-images/lock")
# A step reads the folder that the plan wrote for it. One that is not part of an image writes to OUT.
STEP = Path("/step")
OUT = Path("/out")


def read_slice() -> dict[str, Any]:
    data: dict[str, Any] = json.loads((STEP / "slice.json").read_text())
    return data
