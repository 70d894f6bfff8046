"""The build gate: proves from files and metadata alone that an environment is what it claims to be."""

from vllm_tools.image.verify.gate import (
    dependencies,
    files,
    imports,
    lock,
    plan,
    torch_family,
    triton,
    triton_kernels,
)
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.findings import Finding

CHECKS = (
    files.check_files,
    files.check_overlaps,
    lock.check_duplicates,
    lock.check_lock,
    imports.check,
    plan.check,
    dependencies.check,
    torch_family.check,
    triton.check,
    triton_kernels.check,
)


def run_checks(environment: Environment | None = None) -> list[Finding]:
    """One finding per check, by default for the running interpreter. Imports nothing that it checks."""
    environment = environment or Environment.current()
    unreadable = [
        Finding("image-record", "fault", error.cause, fix=error.fix) for error in environment.unreadable
    ]
    return [*unreadable, *(check(environment) for check in CHECKS)]
