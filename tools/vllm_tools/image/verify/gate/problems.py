"""Turns problems with single files into one finding, and applies GATE_WAIVE to them."""

from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.findings import Finding, Status, capped, counted

PATHS_PER_GROUP = 5
GROUPS = 20

Problem = tuple[str, str, str]  # The owner, the path relative to site-packages, and what is wrong with it.


def judge(
    environment: Environment,
    check: str,
    problems: list[Problem],
    passed: str,
    failed: str,
    fix: str,
    noun: str = "file",
    status: Status = "fault",
) -> Finding:
    faults = [
        problem
        for problem in problems
        if not any(fnmatchcase(problem[1], glob) for glob in environment.waivers)
    ]
    if faults:
        return Finding(check, status, f"{counted(len(faults), noun)} {failed}", _grouped(faults), fix)
    if problems:
        summary = f"{counted(len(problems), noun)} {failed}, waived by GATE_WAIVE"
        return Finding(check, "warning", summary, _grouped(problems))
    return Finding(check, "ok", passed)


def _grouped(problems: Iterable[Problem]) -> list[str]:
    """A few paths for each package, so that one ruined package cannot hide the next."""
    groups = defaultdict(list)
    for owners, path, what in sorted(problems):
        groups[owners].append(f"{path} {what}".rstrip())
    lines = [
        f"{owners}: {line}"
        for owners in list(groups)[:GROUPS]
        for line in capped(groups[owners], PATHS_PER_GROUP)
    ]
    if rest := list(groups)[GROUPS:]:
        lines.append(f"also in: {', '.join(rest)}")
    return lines
