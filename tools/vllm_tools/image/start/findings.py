"""What a start-up check is given, and what it reports."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tools.image.start.arguments import Options
from vllm_tools.image.start.system import SITE, System
from vllm_tools.spec.advice import advise
from vllm_tools.spec.facts import Facts
from vllm_tools.spec.findings import Finding

MIB = 1 << 20
GIB = 1 << 30


class Start(NamedTuple):
    """One attempt to start a server."""

    image: Facts
    options: Options
    environ: Mapping[str, str]
    system: System
    uid: int
    model: str = ""
    import_path: tuple[str, ...] = ()  # The folders that the server's Python searches before its own.
    site: str = SITE

    @property
    def hub(self) -> str:
        """The folder of the downloaded models."""
        folder = self.environ[self.hub_variable]
        return f"{folder}/hub" if self.hub_variable == "HF_HOME" else folder

    @property
    def hub_variable(self) -> str:
        return next(filter(self.environ.get, ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")), "HF_HOME")

    def to_get(self, extra: str, device: str = "") -> str:
        """How to get an image with this extra. It is for this image's device, unless the extra needs another."""
        option = "" if (device := device or self.image.device) == "cpu" else f"--device {device} "
        return self.advice("extra", options=f"{option}--extra {extra}")

    @property
    def offline(self) -> bool:
        return self.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes")

    def advice(self, subject: str, **values: object) -> str:
        return advise(subject, self.environ, **values)


def problem(cause: str, fix: str, fatal: bool = False) -> Finding:
    return Finding("start", "fault" if fatal else "warning", cause, fix=fix)


def message(finding: Finding) -> str:
    level = "error" if finding.status == "fault" else "warning"
    return f"vllm-images: {level}: {finding.summary}\n  Fix: {finding.fix}"
