"""Chooses the files of a warm run that go into the image."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from vllm_tools.image.start.warm import FORMAT, RUNS
from vllm_tools.spec.errors import ToolError

_LEFT_OUT = re.compile(
    r".*(\.lock|\.tmp|/locks/.*)"
    r"|.*/cache_key_factors\.json"  # It lists the VLLM_* variables for people to read, and vLLM never opens it.
    r"|(xdg|triton-home)/.*"  # Downloads.
    r"|(flashinfer|torch-extensions)/.*"  # ninja would build these again in another folder.
)


def gather(caches: Path, stored: Path, layer: Path, private: Iterable[str]) -> None:
    """Copy what the image does not have yet. No file may hold one of the `private` texts."""
    # A client decodes the password in a proxy's URL.
    forbidden = {os.fsencode(form) for text in private for form in (text, unquote(text))}
    for path in caches.rglob("*"):
        name = path.relative_to(caches).as_posix()
        if path.is_symlink() or not path.is_file() or _LEFT_OUT.fullmatch(name):
            continue
        content = path.read_bytes()
        if any(text in content for text in forbidden):
            raise ToolError(
                f"the cache file {name} holds a secret or the text of a request",
                "give a token as HF_TOKEN, not as an argument, and switch off any cache of requests",
            )
        if not ((stored / name).is_file() and (stored / name).read_bytes() == content):
            _write(layer / name, content)


def record(layer: Path, hardware: str, settings: dict[str, str]) -> None:
    text = json.dumps(
        {"format": FORMAT, "hardware": hardware, "settings": settings}, indent=1, sort_keys=True
    )
    _write(layer / RUNS / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.json", text.encode())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
