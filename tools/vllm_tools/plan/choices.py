"""A build's arguments, checked against the release and the wheelhouse before anything large is downloaded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_tools.errors import ToolError
from vllm_tools.kernels import EXTENSIONS
from vllm_tools.plan.pins import Pin, read_lock, read_release
from vllm_tools.plan.wheelhouse import read_wheelhouse

MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


def _one_of(what: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise ToolError(f"unknown {what} {value!r}", f"choose from: {', '.join(allowed)}")
    return value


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

    @property
    def x86_cpu(self) -> bool:
        return self.device == "cpu" and self.arch == "x86_64"

    @property
    def vllm_origin(self) -> str:
        """Where the vLLM wheel is downloaded from. A compiled one starts from PyPI's too."""
        if "vllm" in self.wheelhouse:
            return "wheelhouse"
        return "index" if (self.device, self.kernels) == ("cpu", "prebuilt") else "pypi"

    def facts(self) -> dict[str, Any]:
        """The content of image.json."""
        # The list is for both architectures: what the tests install on this one is not left out.
        present = set(read_lock(self.lock_folder / "test.txt", self.arch))
        present = present | {"triton"} if self.triton_cpu else present - {"triton"}
        listed = self.release["left_out"].get(self.lock_folder.name, {})
        left_out = {name: reason for name, reason in listed.items() if name not in present}
        return {
            "format": 1,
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
            "left_out": left_out,
        }


def choose(arguments: Mapping[str, str], locks: Path, wheelhouse: dict[str, Pin] | Path) -> Choices:
    """`arguments` are the Dockerfiles' build arguments, with DEVICE and TARGETARCH."""
    device = arguments["DEVICE"]
    cpu = device == "cpu"
    arch = MACHINES[_one_of("architecture", arguments["TARGETARCH"], MACHINES)]
    sources = _one_of("SOURCES", arguments["SOURCES"], ("upstream", "pypi")) if cpu else "pypi"
    release = read_release(locks, arguments["RELEASE"])
    folder = locks / arguments["RELEASE"] / (f"cpu-{sources}" if cpu else device)
    offered = sorted(path.stem.removeprefix("extra-") for path in folder.glob("extra-*.txt"))
    isa = _one_of("CPU_ISA", arguments.get("CPU_ISA", "all"), ("all", *EXTENSIONS))
    choices = Choices(
        device=device,
        sources=sources,
        arch=arch,
        release=release,
        lock_folder=folder,
        wheelhouse=read_wheelhouse(wheelhouse, arch) if isinstance(wheelhouse, Path) else wheelhouse,
        kernels=_one_of("KERNELS", arguments.get("KERNELS", "prebuilt"), ("prebuilt", "compiled")),
        cpu_isa=list(EXTENSIONS) if isa == "all" else [isa],
        triton_cpu=cpu and _one_of("TRITON_CPU", arguments["TRITON_CPU"], ("yes", "no")) == "yes",
        triton_kernels="none"
        if cpu
        else _one_of("TRITON_KERNELS", arguments["TRITON_KERNELS"], ("vendored", "wheelhouse")),
        extras=sorted(
            {
                _one_of("extra", name, offered)
                for name in arguments.get("EXTRAS", "").replace(",", " ").split()
            }
        ),
    )
    if cpu:
        _check_kernels(choices)
        _check_triton(choices)
    elif ("triton-kernels" in choices.wheelhouse) != (choices.triton_kernels == "wheelhouse"):
        raise ToolError(
            "a triton_kernels wheel in the wheelhouse would shadow vLLM's own copy, "
            "so the wheel and TRITON_KERNELS=wheelhouse go together",
            "give both (--override-triton-kernels) or neither; PyPI's triton-kernels is an unrelated project",
        )
    return choices


def _check_kernels(choices: Choices) -> None:
    own_wheel = "vllm" in choices.wheelhouse
    if choices.arch != "x86_64" and (choices.kernels == "compiled" or choices.sources == "pypi"):
        raise ToolError(
            "on aarch64 vLLM's kernels need Arm's Compute Library, which PyPI and Debian do not have",
            "use the upstream sources and their prebuilt kernels, or put your own vLLM wheel in the wheelhouse",
        )
    if choices.kernels == "compiled" and own_wheel:
        raise ToolError(
            "the wheelhouse has a vLLM wheel, so nothing is to be compiled", "set KERNELS=prebuilt"
        )
    if choices.kernels == "prebuilt" and choices.sources == "pypi" and not own_wheel:
        raise ToolError("PyPI has no CPU wheel of vLLM", "set KERNELS=compiled, or put one in the wheelhouse")
    if choices.kernels == "prebuilt" and len(choices.cpu_isa) == 1:
        raise ToolError(
            "CPU_ISA selects what is compiled, and this build compiles nothing", "leave CPU_ISA at all"
        )


def _check_triton(choices: Choices) -> None:
    wanted = choices.release["triton_cpu"]
    supplied = choices.wheelhouse.get("triton")
    supply = f"put {wanted['url']} into a folder and pass that as the wheelhouse (--wheelhouse DIR)"
    if supplied and not supplied.version.endswith("+cpu"):
        raise ToolError(f"triton {supplied.version} in the wheelhouse is not triton-cpu", supply)
    if supplied and not choices.triton_cpu:
        raise ToolError(
            "the wheelhouse has triton-cpu, but the image's label would deny it", "set TRITON_CPU=yes"
        )
    if choices.triton_cpu and not supplied and (choices.sources == "pypi" or not choices.x86_cpu):
        raise ToolError(
            "TRITON_CPU=yes, but these sources do not have triton-cpu for this architecture", supply
        )
    if choices.x86_cpu and wanted["required"] and not choices.triton_cpu:
        raise ToolError(
            f"vLLM {choices.release['release']} does not start on x86 without triton-cpu, which is not on PyPI",
            f"{supply}, or leave the release unset to get the last one that runs without it",
        )
