"""A build's arguments, checked against the release and the wheelhouse before anything large is downloaded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from vllm_tools.common.kernels import EXTENSIONS
from vllm_tools.plan.additions import LOCK_AGAIN, Additions, read_additions
from vllm_tools.plan.extras import checked_extras
from vllm_tools.plan.pins import read_release
from vllm_tools.plan.wheelhouse import read_wheelhouse
from vllm_tools.spec import secrets
from vllm_tools.spec.debian import wanted_packages
from vllm_tools.spec.devices import device_named, one_of
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import debian_packages, left_out_by
from vllm_tools.spec.gpus import Target, wanted_gpus
from vllm_tools.spec.options import settle
from vllm_tools.spec.platform import MACHINES
from vllm_tools.spec.requirements import Pin, read_lock
from vllm_tools.spec.version import VERSION


@dataclass(frozen=True)
class Choices:
    device: str
    sources: str
    arch: str
    release: dict[str, Any]
    lock_folder: Path
    wheelhouse: dict[str, Pin]
    kernels: str
    cpu_isa: list[str]
    triton_cpu: bool
    triton_kernels: str
    extras: list[str]
    """Those that were chosen, and those that they include."""
    arguments: dict[str, str] = field(default_factory=dict)
    """Every build argument of the device, with its default where none was given."""
    cross_built: bool = False
    additions: Additions = field(default_factory=Additions)
    debian: dict[str, str] = field(default_factory=dict)
    """The Debian packages that the user and the extras add, each with its minimum version or an empty one."""
    gpus: list[Target] = field(default_factory=list)

    @property
    def x86_cpu(self) -> bool:
        return self.device == "cpu" and self.arch == "x86_64"

    @property
    def stripped(self) -> set[str]:
        """The test requirements that no image gets. The stage vllm-test-deps takes them out of the test lock."""
        return {"triton", "decord"} if self.arch == "aarch64" else {"triton"}

    @property
    def vllm_origin(self) -> str:
        """Where the vLLM wheel is downloaded from. A compiled one starts from PyPI's too."""
        if "vllm" in self.wheelhouse:
            return "wheelhouse"
        return "index" if (self.device, self.kernels) == ("cpu", "prebuilt") else "pypi"

    @property
    def vllm_version(self) -> str:
        if own := self.wheelhouse.get("vllm"):
            return own.version
        return "+".join(filter(None, (self.release["release"], device_named(self.device).version_label)))

    @property
    def requirements(self) -> list[str]:
        """The lines of WITH."""
        return list(filter(None, map(str.strip, self.arguments["WITH"].splitlines())))

    def facts(self) -> dict[str, Any]:
        """The content of image.json."""
        # The list is for both architectures: what the tests install on this one is not left out.
        tested = read_lock(self.lock_folder / "test.txt", self.arch).keys() - self.stripped
        present = {*tested, *self.additions.versions}
        present = present | {"triton"} if self.triton_cpu else present - {"triton"}
        listed = self.release["left_out"].get(self.lock_folder.name, {})
        listed = listed | {n: why for n, why in left_out_by(self.extras).items() if n not in self.wheelhouse}
        left_out = {name: reason for name, reason in listed.items() if name not in present}
        return {
            "format": 1,
            "vllm_images": VERSION,
            "device": self.device,
            "release": self.release["release"],
            "sources": self.sources,
            "arch": self.arch,
            "cpu_isa": self.cpu_isa if self.x86_cpu else [],
            "triton_cpu": self.triton_cpu,
            "triton_cpu_required": self.x86_cpu and self.release["triton_cpu"]["required"],
            "triton_cpu_url": self.release["triton_cpu"]["url"],
            "triton_kernels": self.triton_kernels,
            "wheelhouse": sorted(self.wheelhouse),
            "extras": self.extras,
            "kernels": self.kernels,
            "gpus": [str(target) for target in self.gpus],
            "left_out": left_out,
            "overrides": self.additions.overrides,
        }


def choose(arguments: Mapping[str, str], locks: Path, wheelhouse: dict[str, Pin] | Path) -> Choices:
    """`arguments` are the Dockerfiles' build arguments, with DEVICE and TARGETARCH."""
    device, docker_arch = arguments["DEVICE"], one_of("architecture", arguments["TARGETARCH"], MACHINES)
    settled = settle(device, docker_arch, arguments)
    refuse_secrets(settled)
    arch = MACHINES[docker_arch]
    variant = device_named(device).variants[settled.get("SOURCES", "pypi")]
    release = read_release(locks, settled["RELEASE"])
    folder = locks / settled["RELEASE"] / variant.name
    if not folder.is_dir():
        fix = f"run: vllm-images lock {settled['RELEASE']} --device {device}"
        raise ToolError(f"vLLM {settled['RELEASE']} has no lock for {variant.name}", fix, code="no-lock")
    extras = checked_extras(settled["EXTRAS"].replace(",", " ").split(), device, folder)
    isa = settled.get("CPU_ISA", "all")
    choices = Choices(
        device=device,
        sources=variant.sources,
        arch=arch,
        release=release,
        lock_folder=folder,
        wheelhouse=read_wheelhouse(wheelhouse, arch) if isinstance(wheelhouse, Path) else wheelhouse,
        kernels=settled["KERNELS"],
        cpu_isa=list(EXTENSIONS) if isa == "all" else [isa],
        triton_cpu=settled.get("TRITON_CPU") == "yes",
        triton_kernels=settled.get("TRITON_KERNELS", "none"),
        extras=extras,
        arguments=settled,
        cross_built=arguments.get("BUILDARCH", docker_arch) != docker_arch,
        additions=read_additions(folder, arch),
        debian=dict.fromkeys(debian_packages(extras), "") | wanted_packages(settled["APT"]),
        gpus=wanted_gpus(settled.get("GPU", "")),
    )
    for check in (*_DEVICE_CHECKS[device], _check_user, _check_additions):
        check(choices)
    if "VLLM_VERSION" in arguments:
        _check_version(choices)
    return choices


def refuse_secrets(arguments: Mapping[str, str]) -> None:
    """An image's history keeps its build arguments. The model's arguments and adapters are checked word by word."""
    for name, value in arguments.items():
        if name not in ("MODEL_ARGS", "ADAPTERS") and secrets.is_secret(name, value):
            fix = "take them out, and pass them as a netrc file: --secret id=netrc,src=FILE"
            if name == "HF_ENDPOINT":
                fix = "take them out, and give the mirror's token as HF_TOKEN"
            raise secrets.refusal(name, fix)


def _conflict(cause: str, fix: str) -> ToolError:
    return ToolError(cause, fix, code="conflicting-options")


def _check_user(choices: Choices) -> None:
    if not re.fullmatch(r"root|vllm|\d+(:\d+)?", user := choices.arguments["IMAGE_USER"], re.ASCII):
        raise ToolError(f"the image has no user {user!r}", "give root, vllm or UID[:GID]", code="bad-option")


def _check_additions(choices: Choices) -> None:
    for line in choices.requirements:
        try:
            Requirement(line)
        except InvalidRequirement:
            fix = "write it as in requirements.txt, such as 'timm>=1'. A local wheel goes in --wheelhouse"
            raise ToolError(
                f"{line!r} in --with (WITH) is not a requirement", fix, code="bad-option"
            ) from None
    if twice := sorted(choices.additions.versions.keys() & choices.wheelhouse.keys()):
        raise _conflict(
            f"both the image file's lock and the wheelhouse have {', '.join(twice)}",
            f"move the wheel from the wheelhouse to `packages`, and {LOCK_AGAIN}",
        )
    if choices.arguments["WITH"] and choices.additions != Additions():
        raise _conflict(
            "--with is resolved in the build, and could undo what the image file has locked",
            f"move the requirement to `packages`, and {LOCK_AGAIN}",
        )


def _check_version(choices: Choices) -> None:
    version = choices.vllm_version.partition("+")[0]
    if (label := choices.arguments["VLLM_VERSION"]) != version:
        raise _conflict(
            f"the image would be labelled {label}, and hold vLLM {version}", f"set VLLM_VERSION={version}"
        )


def _check_triton_kernels(choices: Choices) -> None:
    if ("triton-kernels" in choices.wheelhouse) != (choices.triton_kernels == "wheelhouse"):
        raise _conflict(
            "a triton_kernels wheel in the wheelhouse would shadow vLLM's own copy, "
            "so the wheel and TRITON_KERNELS=wheelhouse go together",
            "give both (--override-triton-kernels) or neither; PyPI's triton-kernels is an unrelated project",
        )


def _check_kernels(choices: Choices) -> None:
    own_wheel = "vllm" in choices.wheelhouse
    if choices.arch != "x86_64" and (choices.kernels == "compiled" or choices.sources == "pypi"):
        raise _conflict(
            "on aarch64 vLLM's kernels need Arm's Compute Library, which PyPI and Debian do not have",
            "set SOURCES=upstream (--sources upstream), which has prebuilt kernels"
            if choices.sources == "pypi"
            else "keep the prebuilt kernels, or put your own vLLM wheel in the wheelhouse",
        )
    if choices.kernels == "prebuilt" and choices.sources == "pypi" and not own_wheel:
        raise _conflict("PyPI has no CPU wheel of vLLM", "set KERNELS=compiled, or put one in the wheelhouse")
    if choices.kernels == "prebuilt" and len(choices.cpu_isa) == 1:
        raise _conflict(
            "CPU_ISA selects what is compiled, and this build compiles nothing", "leave CPU_ISA at all"
        )


def _check_own_wheel(choices: Choices) -> None:
    if choices.kernels != "prebuilt" and "vllm" in choices.wheelhouse:
        raise _conflict(
            "the wheelhouse has a vLLM wheel, so nothing is to be compiled",
            "set KERNELS=prebuilt (leave out --compile-kernels and --cutlass), or take the wheel out",
        )


def _check_gpus(choices: Choices) -> None:
    if choices.kernels != "prebuilt" and not choices.gpus:
        raise ToolError(
            "vLLM's CUDA kernels are to be compiled, and no GPU is named to compile them for",
            'add --gpu ARCH, such as --gpu h100, or gpu = ["h100"] in the image file (the build argument is GPU)',
            code="gpu-required",
        )


def _check_triton(choices: Choices) -> None:
    wanted = choices.release["triton_cpu"]
    supplied = choices.wheelhouse.get("triton")
    supply = f"put {wanted['url']} into a folder and pass that as the wheelhouse (--wheelhouse DIR)"
    if supplied and not supplied.version.endswith("+cpu"):
        raise _conflict(f"triton {supplied.version} in the wheelhouse is not triton-cpu", supply)
    if supplied and not choices.triton_cpu:
        raise _conflict("the wheelhouse contains triton-cpu, but TRITON_CPU=no", "set TRITON_CPU=yes")
    if choices.triton_cpu and not supplied and (choices.sources == "pypi" or not choices.x86_cpu):
        raise _conflict(
            "TRITON_CPU=yes, but these sources do not have triton-cpu for this architecture", supply
        )
    if choices.x86_cpu and wanted["required"] and not choices.triton_cpu:
        raise ToolError(
            f"vLLM {choices.release['release']} does not start on x86 without triton-cpu, which is not on PyPI",
            f"{supply}, or leave the release unset to get the last one that runs without it",
            code="triton-cpu-required",
        )


_DEVICE_CHECKS = {
    "cpu": (_check_own_wheel, _check_kernels, _check_triton),
    "cuda": (_check_own_wheel, _check_gpus, _check_triton_kernels),
}
