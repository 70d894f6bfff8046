"""Turns a request into build arguments and named contexts, and checks them as the build itself would."""

import hashlib
import os
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from vllm_images import paths
from vllm_images.build.request import Request, dockerfile_default, one_of
from vllm_images.build.sources import choose_sources
from vllm_images.engine import ARCH_NAMES, is_remote
from vllm_images.errors import UserError
from vllm_images.network import Network, redact, require_http, split_credentials
from vllm_tools.kernels import EXTENSIONS, native_isa
from vllm_tools.plan.choices import MACHINES, Choices, choose
from vllm_tools.plan.pins import read_release
from vllm_tools.plan.wheelhouse import read_wheelhouse

HOSTS = {"cpu": ("TORCH_INDEX", "VLLM_INDEX", "GITHUB_MIRROR"), "cuda": ("FLASHINFER_INDEX",)}
PASSED_ON = ("BASE_IMAGE", "GATE_WAIVE")


@dataclass(frozen=True)
class Recipe:
    request: Request
    choices: Choices
    arguments: dict[str, str]
    contexts: dict[str, str]
    network: Network
    hosts: dict[str, str]

    def tags(self, target: str) -> list[str]:
        device, release = self.request.device, self.arguments["RELEASE"]
        defaults = [f"{target}:{device}", f"{target}:{release}-{device}"]
        if self.arguments.get("SOURCES") == "pypi":
            defaults.append(f"{target}:{release}-{device}-pypi")  # docker-bake.hcl gives this name too.
        return self.request.tags or defaults


def _locks(request: Request, release: str) -> Path:
    if request.offline:
        return request.offline / "locks"
    if folder := paths.locks_holding(release):
        return folder
    raise UserError(
        f"vLLM {release} has no lock. Locked releases: {', '.join(paths.locked_releases())}.",
        f"Choose one of those, or run `vllm-images lock {release}`.",
    )


def _architecture(request: Request, machine: str) -> str:
    if request.platform:
        return one_of("platform", request.platform, ("linux/amd64", "linux/arm64")).removeprefix("linux/")
    return one_of("architecture", ARCH_NAMES.get(machine, machine.lower()), tuple(MACHINES))


def _cpu_isa(request: Request, compiled: bool, remote: bool) -> str:
    isa = one_of("--cpu-isa", request.cpu_isa or "native", ("native", "all", *EXTENSIONS))
    if isa != "native":
        return isa
    if not compiled or (request.push and not request.cpu_isa):
        return "all"
    # This machine's CPU says nothing about a remote engine's, or about one that is emulated.
    remote = remote or is_remote(os.environ.get("DOCKER_HOST", ""))
    if remote or platform.machine() != "x86_64" or not Path("/proc/cpuinfo").exists():
        return "all"
    return native_isa(Path("/proc/cpuinfo").read_text())


def _additions(requirements: list[str]) -> str:
    for text in requirements:
        try:
            Requirement(text)
        except InvalidRequirement as error:
            raise UserError(
                f"--with {redact(text)!r} is not a requirement.",
                "Write it as in requirements.txt, such as 'timm>=1'. A local wheel goes in --wheelhouse.",
            ) from error
        if redact(text) != text:
            raise UserError(f"--with {redact(text)!r} holds credentials.", "Move them to ~/.netrc.")
    return "\n".join(sorted(requirements))


def _patch_folder(patches: list[Path]) -> Path:
    """A context is a folder, and its patches apply in order of name. It is kept, so that a printed command works."""
    contents = {f"{number:03}-{path.name}": path.read_bytes() for number, path in enumerate(patches, 1)}
    folder = paths.state_dir() / "patches" / hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        draft = folder.parent / f".{os.getpid()}"
        draft.write_bytes(content)
        draft.replace(folder / name)
    return folder


def _hosts(device: str, network: Network) -> tuple[dict[str, str], Network]:
    """The mirrors that the environment names, with their logins moved into the network's netrc."""
    hosts = {}
    for name in filter(os.environ.get, HOSTS[device]):
        require_http(os.environ[name], name)
        url, login = split_credentials(os.environ[name])
        hosts[name] = url.rstrip("/")
        network = replace(network, netrc=network.netrc + login)
    return hosts, network


def _passed_on() -> dict[str, str]:
    if re.search(r"@(?!sha\d+:\w+$)", os.environ.get("BASE_IMAGE", "")):
        raise UserError(
            "BASE_IMAGE holds credentials, or a malformed digest.",
            "Set it to NAME:TAG or NAME@sha256:DIGEST, and run `docker login` for its registry.",
        )
    return {name: os.environ.get(name, "") for name in PASSED_ON}


def make_recipe(
    request: Request,
    network: Network,
    machine: str,
    compile_kernels: bool = False,
    *,
    remote: bool = False,
    remember: bool = True,
) -> Recipe:
    """`remote` says that another machine runs the build. Without `remember`, later builds are not affected."""
    device = request.device
    arch = _architecture(request, machine)
    wheelhouse = read_wheelhouse(request.wheelhouse, MACHINES[arch]) if request.wheelhouse else {}
    mirrors, network = _hosts(device, network)
    if device == "cuda":
        hosts = mirrors
        arguments = {
            "RELEASE": request.release or dockerfile_default(device, "RELEASE"),
            "TRITON_KERNELS": "wheelhouse" if request.override_triton_kernels else "vendored",
            "FLASHINFER_KERNELS": "yes" if request.flashinfer_kernels else "no",
        }
    else:
        hosts = {name: dockerfile_default(device, name) for name in ("TORCH_INDEX", "VLLM_INDEX")} | mirrors
        release = request.release or dockerfile_default(device, "RELEASE", "upstream")
        sources = request.sources
        if sources == "auto":
            facts = read_release(_locks(request, release), release)
            sources = choose_sources(network, hosts, facts, remember) if arch == "amd64" else "upstream"
        triton_cpu = "triton" in wheelhouse or (sources, arch) == ("upstream", "amd64")
        if sources == "pypi" and not triton_cpu:
            release = request.release or dockerfile_default(device, "RELEASE", "pypi")
        compiled = "vllm" not in wheelhouse and (sources == "pypi" or compile_kernels or bool(request.onednn))
        arguments = {
            "RELEASE": release,
            "SOURCES": sources,
            "KERNELS": "compiled" if compiled else "prebuilt",
            "CPU_ISA": _cpu_isa(request, compiled, remote),
            "TRITON_CPU": "yes" if triton_cpu else "no",
        }
    arguments |= {"EXTRAS": ",".join(sorted(set(request.extras))), "WITH": _additions(request.additions)}
    locks = _locks(request, arguments["RELEASE"])
    choices = choose(arguments | {"DEVICE": device, "TARGETARCH": arch}, locks, wheelhouse)

    arguments |= _passed_on()
    if not request.offline:
        arguments |= mirrors | {
            "PYPI_INDEX": network.pypi_index or "",
            "DEBIAN_MIRROR": network.debian_mirror or "",
            "DEBIAN_SECURITY_MIRROR": network.debian_security_mirror or "",
        }
    folders = {
        "locks": None if locks == paths.CONTEXT / "requirements" else locks,
        "wheelhouse": request.wheelhouse,
        "source": request.source,
        "patches": _patch_folder(request.patches) if request.patches else None,
        "onednn-source": request.onednn,
        "offline": request.offline,
    }
    contexts = {name: str(folder.resolve()) for name, folder in folders.items() if folder}
    return Recipe(
        request, choices, {key: value for key, value in arguments.items() if value}, contexts, network, hosts
    )
