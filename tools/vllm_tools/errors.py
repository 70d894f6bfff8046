"""How a tool fails: a cause and a fix on stderr, in the form that `vllm-images build` looks for in a log."""

import sys
from collections.abc import Callable
from typing import NoReturn


class ToolError(Exception):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix


def run(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except ToolError as error:
        sys.stdout.flush()
        sys.exit(f"error: {error.cause}\nfix: {error.fix}")
