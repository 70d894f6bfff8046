"""What an image records about its LoRA adapters. The launcher imports this file, so it imports little."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from vllm_tools.spec.errors import ToolError

FOLDER = "/opt/adapters"
RECORD = f"{FOLDER}/adapters.json"
FORMAT = 1
# The values that --max-lora-rank may have.
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


class Held(NamedTuple):
    source: str
    """NAME@COMMIT on the Hub. It is empty for a folder's files."""
    sha256: str
    """Of its SHA256SUMS file, which has the hash of each of the others."""
    path: str
    """It changes with the files, because vLLM takes it as the adapter's identity in KV stores."""
    rank: int
    switches: list[str]
    """The options without which vLLM would refuse the adapter, or ignore a part of it."""
    fused_experts: bool


def record_text(adapters: Mapping[str, Held]) -> str:
    entries = {name: held._asdict() for name, held in sorted(adapters.items())}
    return json.dumps({"format": FORMAT, "adapters": entries}, indent=1) + "\n"


def parse_record(text: str) -> dict[str, Held]:
    """Each adapter, by the name that it is served under. An image with no adapters has no record, and so no text."""
    if not text:
        return {}
    try:
        data = json.loads(text)
        if data["format"] == FORMAT:
            return {
                name: Held(*(each[key] for key in Held._fields)) for name, each in data["adapters"].items()
            }
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ToolError(f"{RECORD} is damaged, or has a newer format", "rebuild the image, or update vllm-images")
