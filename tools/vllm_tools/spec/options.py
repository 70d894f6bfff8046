"""Every input of a build: its flag or variable, its build argument or named context, its values and its label."""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm_tools.common.kernels import EXTENSIONS
from vllm_tools.common.kernels.cuda.cutlass import VERSION_HEADER
from vllm_tools.spec.devices import DEVICES, device_named, one_of
from vllm_tools.spec.extras import EXTRAS
from vllm_tools.spec.platform import SUITE

CPU, CUDA = ("cpu",), ("cuda",)
# The Hub client's own settings, for the step that downloads a model.
HUB_VARIABLES = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")


@dataclass(frozen=True)
class Option:
    argument: str = ""
    context: str = ""
    flag: str = ""
    """As --help shows it. A flag with no placeholder is a switch, which selects the last of `values`."""
    help: str = ""
    default: str = ""
    values: tuple[str, ...] = ()
    label: str = ""
    devices: tuple[str, ...] = tuple(DEVICES)
    plain: bool = False
    """The command passes the flag's value on as it is, or with no flag, that of the variable named `argument`."""
    landmark: str = ""
    """A file that the context's folder must have."""

    @property
    def name(self) -> str:
        """The flag as a Python name."""
        return self.flag.partition(" ")[0].removeprefix("--").replace("-", "_")


OPTIONS = (
    Option("RELEASE", flag="--release V", help="A locked vLLM release.", label="vllm-images.release"),
    Option("VLLM_VERSION", label="org.opencontainers.image.version"),
    Option("EXTRAS", flag="--extra NAME", help=f"One of: {', '.join(EXTRAS)}."),
    Option("WITH", flag="--with REQUIREMENT", help="Resolved under the image's pins."),
    Option("APT", flag="--apt PACKAGE", help="A Debian package, or NAME>=VERSION for a fix."),
    Option("REFRESH", flag="--refresh", help="Take Debian's current updates."),
    Option(
        "IMAGE_USER",
        flag="--user USER",
        help="vllm-openai's default user: root, or UID[:GID].",
        default="2000:0",
        plain=True,
    ),
    Option(
        "SOURCES",
        flag="--sources auto|upstream|pypi",
        help="Where CPU wheels come from.",
        default="upstream",
        values=tuple(DEVICES["cpu"].variants),
        label="vllm-images.sources",
        devices=CPU,
    ),
    Option(
        "CPU_ISA",
        flag="--cpu-isa ISA",
        help=f"native (default), all (default with --push and publish), {', '.join(EXTENSIONS)}.",
        default="all",
        values=("all", *EXTENSIONS),
        label="vllm-images.cpu-isa",
        devices=CPU,
    ),
    Option(
        "KERNELS",
        flag="--compile-kernels",
        help="Compile vLLM's kernels even if you did not change them.",
        values=DEVICES["cuda"].kernels,
        label="vllm-images.kernels",
        plain=True,
    ),
    Option("TRITON_CPU", values=("no", "yes"), label="vllm-images.triton-cpu", devices=CPU),
    Option("ONEDNN_WORKAROUND", values=("no", "yes"), label="vllm-images.onednn-workaround", devices=CPU),
    Option(
        "FLASHINFER_KERNELS",
        flag="--flashinfer-kernels",
        help="Add FlashInfer's prebuilt kernels.",
        default="no",
        values=("no", "yes"),
        label="vllm-images.flashinfer-kernels",
        devices=CUDA,
        plain=True,
    ),
    Option(
        "GPU",
        flag="--gpu ARCH",
        help="native (default), all (default with --push and publish), none, or a GPU such as h100 or 9.0.",
        default="all",
        label="vllm-images.gpu",
        devices=CUDA,
    ),
    Option(
        "TRITON_KERNELS",
        flag="--override-triton-kernels",
        help="Let the wheelhouse's triton_kernels shadow vLLM's.",
        default="vendored",
        values=("vendored", "wheelhouse"),
        label="vllm-images.triton-kernels",
        devices=CUDA,
        plain=True,
    ),
    Option(
        "MODEL", "model", "--model NAME[@REVISION]|DIR", "A Hub model or a folder, for vllm-openai to hold."
    ),
    Option("MODEL_ARGS"),
    Option("MODEL_INCLUDE", flag="--model-include PATTERN", help="More of the model's files to take."),
    Option(
        "ADAPTERS",
        "adapters",
        "--adapter NAME=SOURCE",
        "A LoRA adapter, from the Hub or a folder, to serve as NAME.",
    ),
    *map(Option, HUB_VARIABLES),
    Option("BASE_IMAGE", default=f"debian:{SUITE}-slim", plain=True),
    Option("GATE_WAIVE", plain=True),
    Option("PYPI_INDEX"),
    Option("DEBIAN_MIRROR"),
    Option("DEBIAN_SECURITY_MIRROR"),
    Option("TORCH_INDEX", default="https://download.pytorch.org/whl/cpu", devices=CPU),
    Option("VLLM_INDEX", default="https://wheels.vllm.ai", devices=CPU),
    Option("GITHUB_MIRROR", devices=CPU),
    Option("FLASHINFER_INDEX", default="https://flashinfer.ai/whl", devices=CUDA),
    Option(context="base"),
    Option(context="locks"),
    Option(context="additions"),
    Option(
        context="wheelhouse",
        flag="--wheelhouse DIR",
        help="Wheels that replace their lock entries, or add to them.",
        plain=True,
    ),
    Option(
        context="source",
        flag="--source DIR",
        help="Your vLLM checkout or unpacked sdist.",
        landmark="vllm/__init__.py",
        plain=True,
    ),
    Option(context="patches", flag="--patch FILE", help="Applied in the order given."),
    Option(
        context="onednn-source",
        flag="--onednn DIR",
        help="oneDNN source to compile instead of Debian's.",
        landmark="CMakeLists.txt",
        devices=CPU,
        plain=True,
    ),
    Option(
        context="cutlass",
        flag="--cutlass DIR",
        help="CUTLASS source to compile vLLM's kernels with.",
        landmark=VERSION_HEADER,
        devices=CUDA,
        plain=True,
    ),
    Option(
        context="cuda-compat",
        flag="--cuda-compat DIR",
        help="NVIDIA's forward-compatibility libraries, for an old driver.",
        devices=CUDA,
        plain=True,
    ),
    Option(
        context="offline",
        flag="--offline DIR",
        help="Build with no network from `fetch`'s folder.",
    ),
)


def options_of(device: str) -> list[Option]:
    return [option for option in OPTIONS if device_named(device).name in option.devices]


def settle(device: str, docker_arch: str, given: Mapping[str, str]) -> dict[str, str]:
    """Each build argument of the device's Dockerfile, checked, with the default that the Dockerfile gives it."""
    declared = [option for option in options_of(device) if option.argument]
    settled = {option.argument: given.get(option.argument, option.default) for option in declared}
    variants = device_named(device).variants
    variant = variants[one_of("SOURCES", settled.get("SOURCES", "pypi"), variants)]
    derived = {
        "RELEASE": variant.release,
        "VLLM_VERSION": given.get("RELEASE") or variant.release,
        "KERNELS": variant.kernels,
        "TRITON_CPU": "yes" if (variant.sources, docker_arch) == ("upstream", "amd64") else "no",
        "ONEDNN_WORKAROUND": "yes" if (given.get("KERNELS") or variant.kernels) == "compiled" else "no",
    }
    settled |= {name: value for name, value in derived.items() if name in settled and not given.get(name)}
    one_of("KERNELS", settled["KERNELS"], device_named(device).kernels)
    for option in declared:
        if option.values:
            one_of(option.argument, settled[option.argument], option.values)
    return settled
