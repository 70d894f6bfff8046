"""The `vllm-gate` command."""

import argparse
import sys
import time

from vllm_tools.image.verify.gate import cublas, plan, run_checks
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.findings import Finding, counted


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="vllm-gate",
        description="Check that this Python environment holds exactly its locked wheels, intact. "
        "Exits with 1 on any fault.",
        epilog="GATE_WAIVE: comma-separated globs, relative to site-packages, of files that may differ "
        "from their RECORD.",
    )
    build = parser.add_argument_group(
        "for this project's Dockerfiles: the labels that the image must agree with"
    )
    for name in plan.Labels._fields:
        build.add_argument(f"--{name}")
    labels = plan.Labels(**vars(parser.parse_args()))
    if any(labels) and not all(labels):
        parser.error("give --device, --target and --vllm together")
    enforce(labels if any(labels) else None)


def enforce(labels: plan.Labels | None = None) -> None:
    """Run every check, print the findings, and exit with 1 if any is a fault."""
    started = time.monotonic()
    environment = Environment.current()
    findings = run_checks(environment) + cublas.check(environment)
    findings += plan.check_build(environment, labels) if labels else []
    # Faults go last, because a failed build repeats only the last lines of its step.
    for finding in sorted(findings, key=lambda finding: finding.status == "fault"):
        print(render(finding))
    if faults := [finding.check for finding in findings if finding.status == "fault"]:
        print(f"gate failed with {counted(len(faults), 'fault')}: {', '.join(faults)}")
        sys.exit(1)
    print(f"gate passed in {time.monotonic() - started:.1f} s")


def render(finding: Finding) -> str:
    notes = [*finding.details, *([f"fix: {finding.fix}"] if finding.fix else [])]
    return "\n".join(
        [f"{finding.status:<8}{finding.check}: {finding.summary}", *(f"{'':<10}{note}" for note in notes)]
    )
