"""Reads the cause and the fix out of a failed build's log."""

import re

from vllm_images.build.progress import Log
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.network_failures import NETWORK

# Code: a pattern in the failed step's output, the cause and the fix. The first match wins.
_KNOWN = NETWORK | {
    "out-of-memory": (
        r"killed signal terminated|exit code: 137",
        "The build ran out of memory",
        "Give the engine at least 4 GB for each core.",
    ),
    "wrong-architecture": (
        r"exec format error",
        "This engine cannot run programs of that architecture",
        "Build on a machine of that kind, or install qemu-user-static.",
    ),
}
# An error with one of these codes only points at another program's message.
_SECOND_HAND = ("step-failed", "compile-failed")
_REPORT = re.compile(
    r"^error: ((?:(?!^error: ).)*?)\n(?:code: ([\w-]+)\n)?fix: (.*)\Z", re.MULTILINE | re.DOTALL
)


def explain_failure(log: Log) -> ToolError:
    lines = list(log.failed.lines) if log.failed else []
    errors = [line for line in log.closing if line.startswith("ERROR")]
    text = "\n".join(lines)
    where = f"\nStep: {log.failed.title}. Log: {log.path}" if log.failed else f"\nLog: {log.path}"

    if log.failed and log.failed.title == "gate":
        cause = f"The gate stopped the build.\n{text}{where}"
        return ToolError(cause, "Each fault above names its own fix.", code="gate-failed")
    own = _REPORT.search(text)
    own_code = (own and own[2]) or "build-failed"
    if own and own_code not in _SECOND_HAND:
        return ToolError(own[1] + where, own[3], code=own_code)
    for code, (pattern, cause, fix) in _KNOWN.items():
        for number, line in enumerate(everything := lines + errors):
            if re.search(pattern, line, re.IGNORECASE):
                evidence = "\n".join(
                    everything[max(0, number - 3) : min(number + 6, len(lines) or number + 1)] or [line]
                )
                return ToolError(f"{cause}:\n{evidence}{where}", fix, code=code)
    shown = (
        [line for line in lines if re.search(r"\berror\b|^E: ", line, re.IGNORECASE)][:15]
        or lines[-15:]
        or errors
    )
    return ToolError(
        "The build failed:\n" + "\n".join(shown) + where,
        "Fix the error above, and build again.",
        code=own_code,
    )
