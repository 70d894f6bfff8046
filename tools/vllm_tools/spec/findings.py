"""The result of one check, shared by the gate and the doctor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "warning", "fault", "skipped", "unknown"]  # Unknown: the check ran out of time.


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    summary: str
    details: list[str] = field(default_factory=list)
    fix: str = ""


def capped(lines: Sequence[str], limit: int) -> list[str]:
    """The first `limit` lines, and a count of the others."""
    if len(lines) <= limit + 1:
        return list(lines)
    return [*lines[:limit], f"... and {len(lines) - limit:,} more"]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
