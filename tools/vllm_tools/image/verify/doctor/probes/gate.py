"""The build gate's checks, on the files as they are now."""

from collections.abc import Iterator

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.gate import run_checks
from vllm_tools.spec.findings import Finding


def probe(context: Context) -> Iterator[Finding]:
    yield from run_checks()
