"""The steps from vLLM's release, or a user's source, to the files of its layers. Each module is one build step."""

import json
from pathlib import Path
from typing import Any

SLICE = Path("/slice")
OUT = Path("/out")


def read_slice() -> dict[str, Any]:
    data: dict[str, Any] = json.loads((SLICE / "slice.json").read_text())
    return data
