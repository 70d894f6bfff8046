"""What a warm run and its proof tell the host, and how their answers are compared."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tools.image.start.warm import REPORT

# Some kernels add in no fixed order. These allow two steps of a bfloat16 logit, and of a number near one.
_LOG_PROBABILITY_ROUNDING, _VECTOR_ROUNDING = 0.3, 0.02


class Report(NamedTuple):
    hardware: str
    seconds: float
    """Until the server was ready."""
    kinds: list[str]
    """The kinds of request that it answered."""
    answers: list[Any]
    compiled: list[str]

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / REPORT).write_text(json.dumps(self._asdict()))


def read(folder: Path) -> Report:
    return Report(**json.loads((folder / REPORT).read_bytes()))


def agree(first: Report, second: Report) -> bool:
    """Whether the answers differ by no more than rounding."""
    pairs = zip(first.answers, second.answers, strict=False)
    return len(first.answers) == len(second.answers) and all(all(_close(*pair)) for pair in pairs)


def _close(first: list[Any], second: list[Any]) -> Iterator[bool]:
    yield len(first) == len(second)
    for one, other in zip(first, second, strict=False):
        if isinstance(one, dict):
            chosen = {max(step, key=step.__getitem__) for step in (one, other)}
            for token in chosen:
                yield abs(one.get(token, math.inf) - other.get(token, math.inf)) <= _LOG_PROBABILITY_ROUNDING
            if len(chosen) > 1 or next(iter(one)) != next(iter(other)):
                return  # After a near tie, the two continue different texts.
        elif isinstance(one, list):
            yield from _close(one, other)
        elif isinstance(one, str):
            yield one == other
        else:  # JSON has null for NaN.
            yield None not in (one, other) and math.isclose(
                one, other, rel_tol=_VECTOR_ROUNDING, abs_tol=_VECTOR_ROUNDING
            )
