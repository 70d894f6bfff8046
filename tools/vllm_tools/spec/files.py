"""Reads a text file that a user wrote or merged. One that is absurdly large or deep is refused at once."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_tools.spec.errors import ToolError

MAX_BYTES = 8 * 2**20
_TOO_DEEP = "it is nested too deeply"
_CONFLICT = re.compile(r"^(<{7}|>{7})", re.MULTILINE)
# tomllib's time and memory grow with the square of the number of a key's parts.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){50}""")


def read_bytes(path: Path, code: str, limit: int = MAX_BYTES) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ToolError(
            f"{path} is larger than {limit >> 20} MiB", "check that it is the right file", code=code
        )
    return data


def refuse_conflict(text: str, name: Path | str, code: str, fix: str = "resolve it") -> None:
    if marker := _CONFLICT.search(text):
        number = text.count("\n", 0, marker.start()) + 1
        raise ToolError(f"{name}, line {number}, has a merge conflict", fix, code=code)


def _parse(loads: Callable[[str], Any], text: str) -> Any:
    try:
        return loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def parse_json(data: bytes) -> Any:
    """Whatever is wrong with it is a ValueError."""
    return _parse(json.loads, data.decode("utf-8-sig"))


def parse_toml(text: str) -> Any:
    """Whatever is wrong with it is a ValueError."""
    if _LONG_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    return _parse(tomllib.loads, text)
