"""What the user asked to build, and the Dockerfiles' own defaults."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from vllm_images import paths
from vllm_images.errors import UserError

DEVICES = ("cpu", "cuda")
IMAGE_TARGETS = ("vllm-openai", "vllm-test", "vllm-dev")
WHEEL_TARGET = "vllm-wheel"


@dataclass
class Request:
    """The options of `vllm-images build`. None leaves the choice to the command."""

    device: str = "cpu"
    targets: list[str] = field(default_factory=lambda: ["vllm-openai"])
    release: str | None = None
    sources: str = "auto"
    tag: str | None = None
    cpu_isa: str | None = None
    wheelhouse: Path | None = None
    source: Path | None = None
    patches: list[Path] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    additions: list[str] = field(default_factory=list)
    platform: str | None = None
    onednn: Path | None = None
    flashinfer_kernels: bool = False
    override_triton_kernels: bool = False
    offline: Path | None = None
    output: Path = Path("dist")
    refresh: bool = False
    no_cache: bool = False
    push: bool = False
    builder: str | None = None
    cache_from: list[str] = field(default_factory=list)
    cache_to: list[str] = field(default_factory=list)
    verbose: bool = False
    more_tags: list[str] = field(default_factory=list)

    @property
    def tags(self) -> list[str]:
        """Every name that the user gave the image."""
        return list(dict.fromkeys(filter(None, [self.tag, *self.more_tags])))

    def check(self) -> None:
        cpu = self.device == "cpu"
        one_of("device", self.device, DEVICES)
        one_of("sources", self.sources, ("auto", "upstream", "pypi"))
        for target in self.targets:
            one_of(f"{self.device} target", target, (*IMAGE_TARGETS, WHEEL_TARGET) if cpu else IMAGE_TARGETS)
        if self.tags and (len(self.targets) > 1 or WHEEL_TARGET in self.targets):
            raise UserError("--tag names one image.", "Give it with one image target at a time.")
        if self.push and not self.tags:
            raise UserError("--push needs to know where to.", "Add --tag REGISTRY/NAME:TAG.")
        if self.offline and self.refresh:
            raise UserError(
                "An offline folder has no updates to take.", "Run `vllm-images fetch --refresh` first."
            )
        other_device = (
            {
                "--flashinfer-kernels": self.flashinfer_kernels,
                "--override-triton-kernels": self.override_triton_kernels,
            }
            if cpu
            else {"--cpu-isa": self.cpu_isa, "--onednn": self.onednn}
        )
        if given := [flag for flag, value in other_device.items() if value]:
            raise UserError(
                f"{given[0]} does not apply to the {self.device} image.", "Leave it out, or change --device."
            )
        self._check_paths()

    def _check_paths(self) -> None:
        folders = {
            "--wheelhouse": (self.wheelhouse, "."),
            "--source": (self.source, "vllm/__init__.py"),
            "--onednn": (self.onednn, "CMakeLists.txt"),
        }
        for flag, (folder, landmark) in folders.items():
            if folder and not folder.is_dir():
                raise UserError(f"{flag} {folder} is not a folder.", "Check the path.")
            if folder and not (folder / landmark).exists():
                raise UserError(
                    f"{flag} {folder} has no {landmark}.", "Name the top folder of the source tree."
                )
        for patch in self.patches:
            if not patch.is_file():
                raise UserError(f"--patch {patch} is not a file.", "Check the path.")


def one_of(what: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise UserError(f"Unknown {what} {value!r}.", f"Choose from: {', '.join(allowed)}.")
    return value


def dockerfile(device: str) -> Path:
    return paths.CONTEXT / "docker" / f"Dockerfile.{device}"


def dockerfile_default(device: str, argument: str, case: str = "") -> str:
    """Versions and hosts are written in the Dockerfiles only. `case` picks from a `${NAME/case/value}` line."""
    pattern = rf"^ARG {argument}=\$\{{\w+/{case}/(.+)\}}$" if case else rf"^ARG {argument}=(.+)$"
    return str(re.findall(pattern, dockerfile(device).read_text(), re.MULTILINE)[0])
