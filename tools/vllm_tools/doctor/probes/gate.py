"""The build gate's checks, on the files as they are now."""

from collections.abc import Iterator

from vllm_tools.doctor.context import Context
from vllm_tools.findings import Finding
from vllm_tools.gate import run_checks


def probe(context: Context) -> Iterator[Finding]:
    yield from run_checks()
