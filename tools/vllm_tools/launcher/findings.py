"""What a start-up check is given, and what it reports."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tools.facts import Facts
from vllm_tools.launcher.arguments import Options
from vllm_tools.launcher.system import System

MIB = 1 << 20
GIB = 1 << 30


class Start(NamedTuple):
    """One attempt to start a server."""

    image: Facts
    options: Options
    environ: Mapping[str, str]
    system: System
    uid: int


class Finding(NamedTuple):
    cause: str
    fix: str
    fatal: bool = False

    def __str__(self) -> str:
        return f"vllm-images: {'error' if self.fatal else 'warning'}: {self.cause}\n  Fix: {self.fix}"
