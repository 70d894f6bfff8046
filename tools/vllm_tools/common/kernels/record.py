"""What a CUDA wheel of vLLM says about the extensions that were compiled for it. It travels inside the wheel.

The launcher imports this on every start, so it stays clear of `packaging` and `dataclasses`.
"""

import json
from pathlib import Path
from typing import NamedTuple

FILE = "vllm/_compiled.json"


class Compiled(NamedTuple):
    extensions: list[str]
    gpus: list[str]
    """Empty if none of the extensions has GPU code."""
    cutlass: str
    cutlass_pinned: str
    unused: list[str]
    """Changed files that no extension reads on these GPUs."""

    def text(self) -> str:
        return json.dumps({"format": 1, **self._asdict()}, indent=1) + "\n"

    @classmethod
    def parse(cls, text: str) -> "Compiled":
        data = json.loads(text)
        return cls(*(data[name] for name in cls._fields))


def installed(site: str | Path) -> Compiled | None:
    path = Path(site, FILE)
    return Compiled.parse(path.read_text()) if path.is_file() else None
