"""Run probes side by side under one deadline. A probe that raises or crashes becomes a fault."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from vllm_tools.common.gpu import compat
from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes import Probe
from vllm_tools.spec.advice import advise
from vllm_tools.spec.findings import Finding

# No -I: a probe must see what vLLM would see, PYTHONPATH and the user's site-packages included.
START = (
    "import sys; sys.path.insert(0, sys.argv[1]); "
    "from vllm_tools.image.verify.doctor.child import main; main(*sys.argv[2:])"
)
# An isolated probe looks last in the doctor's own path, where another image may keep `packaging`.
START_ISOLATED = "import sys; sys.path += sys.argv[5:]; del sys.argv[5:]; " + START
TOOLS = Path(__file__).resolve().parents[4]

# Empty caches prove that compiling works, and leave the user's caches untouched.
CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "FLASHINFER_WORKSPACE_BASE",
    "TMPDIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TRITON_HOME",
    "VLLM_CACHE_ROOT",
    "VLLM_CONFIG_ROOT",
    "XDG_CACHE_HOME",
)
LOG_LINES = 8


def run_probes(probes: Sequence[Probe], context: Context, timeout: float) -> list[Finding]:
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        processes = [_start(probe, context, stack) for probe in probes]
        findings = []
        for probe, process in zip(probes, processes, strict=True):
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            findings += _collect(probe, context, process.returncode, timeout)
    return findings


def _start(probe: Probe, context: Context, stack: ExitStack) -> "subprocess.Popen[bytes]":
    results = context.path(f"{probe.check}.jsonl")
    results.touch()
    environment = {
        **os.environ,
        **compat.variables(os.environ),
        **dict.fromkeys(CACHE_VARIABLES, context.scratch),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    # Probes run in the scratch folder, and a relative entry must still mean what it means to vLLM.
    if entries := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries.split(os.pathsep)))
    arguments = [str(TOOLS), probe.module, json.dumps(context), str(results)]
    if probe.isolated:
        command = [sys.executable, "-IBu", "-c", START_ISOLATED, *arguments, *filter(None, sys.path)]
    else:
        command = [sys.executable, "-c", START, *arguments]
    with context.path(f"{probe.check}.log").open("wb") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=context.scratch,
            env=environment,
            start_new_session=True,
        )
    stack.callback(_stop, process)
    return process


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """End a probe that still runs, together with the compilers it started."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _collect(probe: Probe, context: Context, code: int | None, timeout: float) -> list[Finding]:
    complete_lines = context.path(f"{probe.check}.jsonl").read_text("utf-8").split("\n")[:-1]
    findings = [Finding(**json.loads(line)) for line in complete_lines]
    if code == 0 and findings:
        return findings
    log = context.path(f"{probe.check}.log").read_text("utf-8", errors="replace").splitlines()
    lines = [line for line in log if line.strip(" ^~")]
    if code is None:
        summary = f"could not check: it did not finish within {timeout:g} s"
        fix = "check again on an idle machine, or allow more time with --timeout SECONDS"
        failure = Finding(probe.check, "unknown", summary, lines[-LOG_LINES:], fix)
    elif code < 0:
        failure = _crash(probe, -code, lines)
    else:
        message = _exception(lines) or [f"ended with status {code} and no result", *lines[-LOG_LINES:]]
        failure = Finding(probe.check, "fault", message[0], message[1:][-LOG_LINES:], probe.fix)
    return [*findings, failure]


def _crash(probe: Probe, number: int, lines: list[str]) -> Finding:
    fixes = {
        signal.SIGILL.value: "the code was built for another CPU: use an image built for this one",
        signal.SIGKILL.value: advise("memory-limit"),
    }
    start = next((i for i, line in enumerate(lines) if line.startswith("Fatal Python error")), None)
    details = lines[-LOG_LINES:] if start is None else lines[max(0, start - 2) :][:LOG_LINES]
    summary = f"crashed with signal {number} ({signal.strsignal(number)})"
    return Finding(probe.check, "fault", summary, details, fixes.get(number, probe.fix))


def _exception(lines: list[str]) -> list[str]:
    """The message that ends the last traceback, then the frame that raised it."""
    starts = [i for i, line in enumerate(lines) if line.startswith("Traceback (most recent call last)")]
    trace = lines[starts[-1] + 1 :] if starts else []
    end = next((i for i, line in enumerate(trace) if not line.startswith(" ")), len(trace))
    frames = [line.strip() for line in trace[:end] if line.startswith("  File ")]
    return [*trace[end:], *frames[-1:]]
