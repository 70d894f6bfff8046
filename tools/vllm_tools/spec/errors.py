"""The one kind of failure that is shown without a traceback, by the command and by every tool in a build or image."""

import sys
from collections.abc import Callable
from typing import NoReturn


class ToolError(Exception):
    """A cause and its fix. Programs steer by `code`, which never changes; docs/errors.md lists the codes."""

    def __init__(self, cause: str, fix: str, exit_code: int = 1, code: str = "") -> None:
        super().__init__(f"{cause}\nFix: {fix}")
        self.cause = cause
        self.fix = fix
        self.exit_code = exit_code
        self.code = code

    def report(self) -> str:
        """The form that `vllm-images build` reads back from a build's log."""
        return f"error: {self.cause}\n" + (f"code: {self.code}\n" if self.code else "") + f"fix: {self.fix}"


def run(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except ToolError as error:
        sys.stdout.flush()
        print(error.report(), file=sys.stderr)
        sys.exit(error.exit_code)
