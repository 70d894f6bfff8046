"""Keeps `python -m venv --clear` away from vLLM's environment."""

import sys
from pathlib import Path

from vllm_tools.image.install.guard import Target
from vllm_tools.spec.errors import ToolError


def check(arguments: list[str], root: str) -> None:
    try:
        Target(Path(root)).refuse_clearing("python -m venv --clear", *arguments)
    except ToolError as error:
        sys.exit(error.report())
