"""What is locked: the rows, their architectures, and the files of a row."""

from dataclasses import dataclass

PYTHON = "3.13"
MANYLINUX = "manylinux_2_39"
ARCHES = ("x86_64", "aarch64")
TORCH_FAMILY = ("torch", "torchaudio", "torchcodec", "torchvision")
VLLM_EXTRAS = ("audio", "bench", "runai")

# Each lock file, and the files that are installed before it.
GROUPS: dict[str, tuple[str, ...]] = {
    "runtime": (),
    "test": ("runtime",),
    "dev": ("runtime", "test"),
    **{f"extra-{name}": ("runtime",) for name in (*VLLM_EXTRAS, "ray")},
}


@dataclass(frozen=True)
class Row:
    name: str
    device: str
    arches: tuple[str, ...]
    cpu_torch: bool = False


ROWS = (
    Row("cuda", "cuda", ARCHES),
    Row("cpu-pypi", "cpu", ("x86_64",)),
    Row("cpu-upstream", "cpu", ARCHES, cpu_torch=True),
)


@dataclass(frozen=True)
class Pin:
    version: str
    via: frozenset[str] = frozenset()
    hashes: frozenset[str] = frozenset()
    sdist_only: bool = False


Pins = dict[str, Pin]


def public(version: str) -> str:
    """`version` without a local part such as +cpu."""
    return version.partition("+")[0]


def versions(pins: Pins) -> dict[str, str]:
    return {name: public(pin.version) for name, pin in pins.items()}
