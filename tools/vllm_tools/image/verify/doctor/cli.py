"""The `vllm-doctor` command."""

import argparse
import os
import signal
import sys
import tempfile
import time
from importlib.util import find_spec

from vllm_tools.image.verify.doctor.context import Context, allows_execution
from vllm_tools.image.verify.doctor.probes import PROBES
from vllm_tools.image.verify.doctor.report import COULD_NOT_CHECK, Report
from vllm_tools.image.verify.doctor.runner import run_probes
from vllm_tools.spec.advice import advise
from vllm_tools.spec.errors import ToolError

TIMEOUT = 55.0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-doctor",
        description="Check this environment's vLLM: its files, its libraries and its compilers.",
        epilog="Exits with 0 when healthy or with warnings only, 1 on faults, 2 when it could not check.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--gpu", action="store_true", help="also run kernels on the GPU")
    parser.add_argument(
        "--timeout", type=seconds, default=TIMEOUT, help="seconds for all checks together (%(default)g)"
    )
    arguments = parser.parse_args(argv)
    # `docker stop` then ends the probes and removes their files, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = examine(arguments.gpu, arguments.timeout)
    except ToolError as error:
        print(f"error: {error.cause}\nfix: {error.fix}", file=sys.stderr)
        return COULD_NOT_CHECK
    except KeyboardInterrupt:
        print("error: interrupted", file=sys.stderr)
        return COULD_NOT_CHECK
    print(report.to_json() if arguments.json else report.to_table())
    return report.exit_code


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise ValueError(text)
    return value


def examine(gpu: bool, timeout: float) -> Report:
    started = time.monotonic()
    version, device = installed_vllm()
    with tempfile.TemporaryDirectory(prefix="vllm-doctor-", dir=scratch_parent()) as scratch:
        context = Context(version, device, gpu, scratch)
        findings = run_probes(PROBES, context, timeout)
    return Report(version, device, round(time.monotonic() - started, 1), findings)


def installed_vllm() -> tuple[str, str]:
    """Its version, and the device that it was built for."""
    if find_spec("packaging"):  # The gate needs it, and so does vLLM.
        from vllm_tools.image.verify.gate.environment import Environment

        environment = Environment.current()
        if vllm := environment.installed.get("vllm"):
            return vllm.version, environment.device or "other"
    missing = "packaging, which vLLM needs," if find_spec("vllm") and not find_spec("packaging") else "vLLM"
    raise ToolError(f"{missing} is not installed for {sys.executable}", "put vLLM's Python first on PATH")


def scratch_parent() -> str:
    """A writable folder, if possible one from which compiled code can be loaded."""
    candidates = (os.environ.get("TMPDIR", ""), "/tmp", "/cache", "/dev/shm")
    writable = [path for path in candidates if os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)]
    if not writable:
        raise ToolError("there is no folder to write to", advise("temporary", folder="/tmp"))
    return os.path.abspath(next(filter(allows_execution, writable), writable[0]))
