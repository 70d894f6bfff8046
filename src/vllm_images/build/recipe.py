"""Turns a request into build arguments and named contexts, and checks them as the build itself would."""

import os
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from vllm_images import base, gpus, offline, paths
from vllm_images import model as models
from vllm_images.build import contexts as staged
from vllm_images.build.request import DEVICES, Request, bad_option, dockerfile_default
from vllm_images.build.sources import choose_sources
from vllm_images.credentials import redact, split_login
from vllm_images.engine import ARCH_NAMES, is_remote
from vllm_images.image_file import repository
from vllm_images.image_file.check import held_releases, stale
from vllm_images.network import Network, require_http, url_login
from vllm_tools.common.kernels import EXTENSIONS, native_isa
from vllm_tools.plan.choices import Choices, choose, refuse_secrets
from vllm_tools.plan.pins import read_release
from vllm_tools.plan.wheelhouse import read_wheelhouse
from vllm_tools.spec import secrets
from vllm_tools.spec.changes import LABEL as OVERRIDES_LABEL
from vllm_tools.spec.debian import listed_packages, wanted_packages
from vllm_tools.spec.devices import device_named, one_of
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.gpus import gpu_words, wanted_gpus
from vllm_tools.spec.options import OPTIONS, options_of, settle
from vllm_tools.spec.platform import MACHINES
from vllm_tools.spec.wheels import sha256

# The mirrors that only some devices use, and the variables that are passed on as they are.
HOSTS = {
    device: tuple(
        option.argument
        for option in options_of(device)
        if option.argument.endswith(("_INDEX", "_MIRROR")) and option.devices != DEVICES
    )
    for device in DEVICES
}
PASSED_ON = tuple(option.argument for option in OPTIONS if option.plain and not option.flag)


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
        if file := self.request.image_file:  # The stock image keeps its names.
            named = file.listed("tag") if target == "vllm-openai" else []
            return self.request.tags or named or [f"{target}:{file.name}-{device}"]
        if (model := self.request.model) and target == "vllm-openai":
            return self.request.tags or [f"{target}:{_tag_word(model.served_name)}-{device}"]
        defaults = [f"{target}:{device}", f"{target}:{release}-{device}"]
        if self.arguments.get("SOURCES") == "pypi":
            defaults.append(f"{target}:{release}-{device}-pypi")  # docker-bake.hcl gives this name too.
        return self.request.tags or defaults

    @property
    def debian_left_out(self) -> list[str]:
        """The optional Debian packages that the offline folder was fetched without."""
        if not self.request.offline:
            return []
        held = offline.Folder(self.request.offline).manifest.get("debian_packages", [])
        listed = listed_packages(paths.CONTEXT / "requirements/debian/runtime.txt")
        return [name for name, optional in listed.items() if optional and name not in held]

    @property
    def _base_labels(self) -> dict[str, str]:
        default = dockerfile_default(self.request.device, "BASE_IMAGE")
        named, archive = self.arguments.get("BASE_IMAGE", ""), None
        if folder := self.request.offline:
            named, archive = offline.Folder(folder).manifest.get("base_image", ""), folder / offline.BASE
        loaded = self.contexts.get("base", "").removeprefix("docker-image://")
        known = base.labels(named if "@" in named else loaded or named or default, archive)
        # Labels are inherited, and a company's base has its own repository and its own base in these.
        inherited = (base.DIGEST_LABEL, repository.SOURCE, repository.REVISION)
        is_bare = named in ("", default) or named.startswith(f"{base.REPOSITORY}:")
        return dict.fromkeys(() if is_bare else inherited, "") | {
            name: text for name, text in known.items() if text
        }

    @property
    def labels(self) -> dict[str, str]:
        """Those that a Dockerfile cannot work out from its arguments."""
        patches = sorted(Path(self.contexts["patches"]).iterdir()) if self.request.patches else []
        overrides = self.choices.additions.overrides
        labels = {
            "vllm-images.modified": "yes" if self.request.source or patches else "",
            "vllm-images.patches": " ".join(
                f"{quote(patch.name)}=sha256:{sha256(patch)}" for patch in patches
            ),
            "vllm-images.debian-left-out": ",".join(self.debian_left_out),
            OVERRIDES_LABEL: ",".join(f"{name}=={each['version']}" for name, each in overrides.items()),
            "vllm-images.overridden": "; ".join(
                need for each in overrides.values() for need in each["ranges"]
            ),
        }
        return (
            self._base_labels | {name: value for name, value in labels.items() if value} | self.request.labels
        )


def _tag_word(model: str) -> str:
    """The model's name without its owner. A name that could be a release's would take the stock image's tag."""
    word = re.sub(r"[^a-z\d_.]+", "-", model.rpartition("/")[2].lower())[:100].strip("-.")
    return word if re.match(r"(?!\d+\.\d).", word) else f"model-{word}".rstrip("-")


def _locks(request: Request, release: str) -> Path:
    if file := request.image_file:
        if not (file.lock / release).is_dir():
            raise stale(
                file, f"has no lock of vLLM {release}", request.device, "Set `release` in the image file"
            )
        return file.lock
    if request.offline:
        return request.offline / "locks"
    if folder := paths.locks_holding(release):
        return folder
    raise ToolError(
        f"vLLM {release} has no lock. Locked releases: {', '.join(paths.locked_releases())}.",
        f"Choose one of those, or run `vllm-images lock {release}`.",
        code="no-lock",
    )


def _architecture(request: Request, machine: str) -> str:
    if request.platform:
        return one_of("platform", request.platform, [f"linux/{name}" for name in MACHINES]).removeprefix(
            "linux/"
        )
    return one_of("architecture", ARCH_NAMES.get(machine, machine.lower()), tuple(MACHINES))


def _for_this_machine(arch: str, remote: bool) -> bool:
    """This machine's hardware says nothing about a remote engine's, or about one that is emulated."""
    remote = remote or is_remote(os.environ.get("DOCKER_HOST", ""))
    return not remote and ARCH_NAMES.get(platform.machine(), platform.machine()) == arch


def _gpu(request: Request, local: bool) -> str:
    words = gpu_words(",".join(request.gpu)) or ["all" if request.for_other_machines else "native"]
    if "native" in words:
        found = gpus.local_targets() if local else []
        words = [*(word for word in words if word != "native"), *(found or ["all"])]
    return ",".join([*{"all", "none"}.intersection(words), *map(str, wanted_gpus(",".join(words)))])


def _cpu_isa(request: Request, compiled: bool, local: bool) -> str:
    isa = one_of("--cpu-isa", request.cpu_isa or "native", ("native", "all", *EXTENSIONS))
    if isa != "native":
        return isa
    if not compiled or (request.for_other_machines and not request.cpu_isa):
        return "all"
    if not local or platform.machine() != "x86_64" or not Path("/proc/cpuinfo").exists():
        return "all"
    return native_isa(Path("/proc/cpuinfo").read_text())


def _additions(requirements: list[str]) -> str:
    for text in requirements:
        if secrets.is_secret("", text):
            raise bad_option(f"--with {redact(text)!r} holds credentials.", "Move them to ~/.netrc.")
    return "\n".join(sorted(requirements))


def _plain_options(request: Request) -> tuple[dict[str, str], dict[str, Path | None]]:
    """The build arguments and the contexts that take a flag's value as it is."""
    arguments, folders = {}, {}
    for option in options_of(request.device):
        value = request.value(option) if option.plain else None
        if value and option.context:
            folders[option.context] = value
        elif value:
            arguments[option.argument] = option.values[-1] if value is True else value
    return arguments, folders


def _hosts(device: str, network: Network) -> tuple[dict[str, str], Network]:
    """The mirrors that the environment names, with their logins moved into the network."""
    hosts = {}
    for name in filter(os.environ.get, HOSTS[device]):
        require_http(os.environ[name], name)
        hosts[name] = split_login(os.environ[name])[0].rstrip("/")
        network = replace(network, logins=network.logins | url_login(os.environ[name]))
    return hosts, network


def _passed_on() -> dict[str, str]:
    if re.search(r"@(?!sha\d+:\w+$)", os.environ.get("BASE_IMAGE", "")):
        raise bad_option(
            "BASE_IMAGE holds credentials, or a malformed digest.",
            "Set it to NAME:TAG or NAME@sha256:DIGEST, and run `docker login` for its registry.",
        )
    return {name: os.environ.get(name, "") for name in PASSED_ON}


def _variant(device: str, arguments: dict[str, str]) -> str:
    return device_named(device).variants[arguments.get("SOURCES", "pypi")].name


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
    device = one_of("device", request.device, DEVICES)
    arch = _architecture(request, machine)
    local = _for_this_machine(arch, remote)
    wheelhouse = read_wheelhouse(request.wheelhouse, MACHINES[arch]) if request.wheelhouse else {}
    mirrors, network = _hosts(device, network)
    defaults = settle(device, arch, {})
    hosts = {name: defaults[name] for name in HOSTS[device] if defaults[name]} | mirrors
    arguments, folders = _plain_options(request)
    in_lock = held_releases(request.image_file) if request.image_file else {}
    variants = device_named(device).variants
    held = {sources: in_lock[each.name] for sources, each in variants.items() if each.name in in_lock}
    release = request.release or held.get("upstream") or held.get("pypi") or defaults["RELEASE"]
    if device == "cpu":
        sources = next(iter(held)) if request.sources == "auto" and len(held) == 1 else request.sources
        if sources == "auto":
            facts = read_release(_locks(request, release), release)
            sources = choose_sources(network, hosts, facts, remember) if arch == "amd64" else "upstream"
        triton_cpu = (
            "triton" in wheelhouse or settle(device, arch, {"SOURCES": sources})["TRITON_CPU"] == "yes"
        )
        default = release if triton_cpu else dockerfile_default(device, "RELEASE", sources)
        release = request.release or held.get(sources) or default
        needed = "vllm" not in wheelhouse and (sources == "pypi" or compile_kernels or bool(request.onednn))
        compiled = needed or "KERNELS" in arguments
        arguments |= {
            "SOURCES": sources,
            "KERNELS": "compiled" if compiled else "prebuilt",
            "CPU_ISA": _cpu_isa(request, compiled, local),
            "TRITON_CPU": "yes" if triton_cpu else "no",
            "ONEDNN_WORKAROUND": "no" if request.onednn else "",
        }
    elif "cutlass" in folders:
        arguments["KERNELS"] = "compiled"
    elif compile_kernels:
        arguments["KERNELS"] = "changed"
    debian = wanted_packages(" ".join(request.apt))
    arguments |= {
        "RELEASE": release,
        "VLLM_VERSION": wheelhouse["vllm"].version.partition("+")[0] if "vllm" in wheelhouse else "",
        "EXTRAS": ",".join(sorted(set(request.extras))),
        "GPU": _gpu(request, local) if device == "cuda" else "",
        "WITH": _additions(request.additions),
        "APT": " ".join(f"{name}>={least}".removesuffix(">=") for name, least in sorted(debian.items())),
    }
    arguments = {name: value for name, value in arguments.items() if value}
    locks = _locks(request, release)
    if (file := request.image_file) and not (locks / release / _variant(device, arguments)).is_dir():
        cause = f"has no lock of vLLM {release} for {_variant(device, arguments)}"
        raise stale(file, cause, device, "Set `release` and `sources` in the image file")
    choices = choose(arguments | {"DEVICE": device, "TARGETARCH": arch}, locks, wheelhouse)

    arguments |= _passed_on() | {f"IMAGE_ENV_{name}": value for name, value in request.variables.items()}
    arguments["BASE_IMAGE"] = request.base or arguments["BASE_IMAGE"]
    if request.model:
        arguments |= models.build_arguments(request.model)
    if not request.offline:
        arguments |= mirrors | {
            "PYPI_INDEX": network.pypi_index or "",
            "DEBIAN_MIRROR": network.debian_mirror or "",
            "DEBIAN_SECURITY_MIRROR": network.debian_security_mirror or "",
        }
    refuse_secrets(arguments)
    folders |= {
        **(models.contexts(request.model, lasting=not remember) if request.model else {}),
        "source": request.source and staged.source(request.source),
        "locks": None if locks == paths.CONTEXT / "requirements" else locks,
        "wheelhouse": request.wheelhouse and staged.wheelhouse(request.wheelhouse, wheelhouse),
        "patches": staged.patches(request.patches) if request.patches else None,
        "additions": request.additions_folder,
        "offline": request.offline,
    }
    contexts = {name: str(folder.resolve()) for name, folder in folders.items() if folder}
    return Recipe(
        request, choices, {key: value for key, value in arguments.items() if value}, contexts, network, hosts
    )
