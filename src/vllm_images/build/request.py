"""What the user asked to build."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_images import paths
from vllm_images.image_file.model import ImageFile, check_labels
from vllm_images.model import Model
from vllm_tools.spec import devices, secrets
from vllm_tools.spec.devices import WHEEL_TARGET, device_named, one_of
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.options import OPTIONS, Option, settle

DEVICES = tuple(devices.DEVICES)


def bad_option(cause: str, fix: str) -> ToolError:
    return ToolError(cause, fix, code="bad-option")


@dataclass
class Request:
    """The options of `vllm-images build`. None leaves the choice to the command."""

    device: str = "cpu"
    targets: list[str] = field(default_factory=lambda: ["vllm-openai"])
    release: str | None = None
    sources: str = "auto"
    tags: list[str] = field(default_factory=list)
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
    published: bool = False
    """`publish` will push the image, once it has been tested."""
    builder: str | None = None
    cache_from: list[str] = field(default_factory=list)
    cache_to: list[str] = field(default_factory=list)
    verbose: bool = False
    user: str | None = None
    compile_kernels: bool = False
    cutlass: Path | None = None
    cuda_compat: Path | None = None
    apt: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    gpu: list[str] = field(default_factory=list)
    image_file: ImageFile | None = None
    """image_file.apply fills in this field, and those after it."""
    variables: dict[str, str] = field(default_factory=dict)
    base: str = ""
    """NAME@DIGEST, if the image file has locked one and BASE_IMAGE names no mirror of it."""
    dockerfile: Path | None = None
    additions_folder: Path | None = None
    model: Model | None = None

    @property
    def for_other_machines(self) -> bool:
        return self.push or self.published

    def value(self, option: Option) -> Any:
        """What the user gave for the option's flag."""
        return getattr(self, option.name, None)

    def check(self) -> None:
        device = device_named(self.device)
        one_of("sources", self.sources, ("auto", *reversed(devices.DEVICES["cpu"].variants)))
        for target in self.targets:
            one_of(f"{self.device} target", target, device.targets)
        if self.tags and (len(self.targets) > 1 or WHEEL_TARGET in self.targets):
            raise bad_option("--tag names one image.", "Give it with one image target at a time.")
        if self.push and not self.tags:
            raise bad_option("--push needs to know where to.", "Add --tag REGISTRY/NAME:TAG.")
        if self.offline and self.refresh:
            raise bad_option(
                "An offline folder has no updates to take.", "Run `vllm-images fetch --refresh` first."
            )
        if self.model and "vllm-openai" not in self.targets:
            raise bad_option(
                "Only vllm-openai holds a model.", "Leave --model out, or add --target vllm-openai."
            )
        check_labels(self.labels)
        for name, value in self.labels.items():
            if secrets.is_secret(name, value):
                raise secrets.refusal(f"the label {name}", "leave that label out")
        for patch in self.patches:
            if not patch.is_file():
                raise bad_option(f"--patch {patch} is not a file.", "Check the path.")
        # SOURCES may stand in the environment for every build, whatever its device.
        for option in (each for each in OPTIONS if each.argument != "SOURCES" and self.value(each)):
            flag, value = option.flag.partition(" ")[0], self.value(option)
            if self.device not in option.devices:
                raise bad_option(
                    f"{flag} does not apply to the {self.device} image.", "Leave it out, or change --device."
                )
            if option.context and option.plain and not value.is_dir():
                raise bad_option(f"{flag} {value} is not a folder.", "Check the path.")
            if option.landmark and not (value / option.landmark).exists():
                raise bad_option(
                    f"{flag} {value} has no {option.landmark}.", "Name the top folder of the source tree."
                )


def dockerfile(device: str) -> Path:
    return paths.CONTEXT / "docker" / f"Dockerfile.{device}"


def dockerfile_default(device: str, argument: str, case: str = "") -> str:
    """A build argument's default on amd64. `case` is a value of SOURCES."""
    return settle(device, "amd64", {"SOURCES": case} if case else {})[argument]
