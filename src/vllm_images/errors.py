"""The one kind of failure that the command shows without a traceback."""


class UserError(Exception):
    """Something that the user can put right: what went wrong, and what to do about it."""

    def __init__(self, cause: str, fix: str, exit_code: int = 1) -> None:
        super().__init__(f"{cause}\nFix: {fix}")
        self.cause = cause
        self.fix = fix
        self.exit_code = exit_code
