"""The result of one check: the gate's, the doctor's, the launcher's, or one of `vllm-images test`.

The launcher imports this on every start, so it stays clear of `dataclasses`.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Status = Literal["ok", "warning", "fault", "skipped", "unknown"]  # Unknown: the check ran out of time.


class Finding(NamedTuple):
    check: str
    status: Status
    summary: str
    details: list[str] = []  # noqa: RUF012 (nothing changes it)
    fix: str = ""


def capped(lines: Sequence[str], limit: int) -> list[str]:
    """The first `limit` lines, and a count of the others."""
    if len(lines) <= limit + 1:
        return list(lines)
    return [*lines[:limit], f"... and {len(lines) - limit:,} more"]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
