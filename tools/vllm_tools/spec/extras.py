"""The extras that a build can choose, and what each one brings."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from packaging.specifiers import SpecifierSet

from vllm_tools.spec.devices import DEVICES
from vllm_tools.spec.errors import ToolError


@dataclass(frozen=True)
class Extra:
    """One that a lock has and this module does not declare, such as a user's own, has these defaults."""

    devices: tuple[str, ...] = tuple(DEVICES)
    includes: tuple[str, ...] = ()
    """The other extras that come with it."""
    debian: tuple[str, ...] = ()
    locked: bool = True
    """It has Python packages of its own, in extra-NAME.txt."""
    on_top: bool = False
    """It is resolved after the other lock files and under their pins, so it cannot change them."""
    connectors: Mapping[str, str] = field(default_factory=dict)
    """Its entries in vLLM's requirements/kv_connectors.txt, each with the package that is installed for it."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The requirements of its packages that stay unmet on purpose, each with the reason."""
    ignored_ranges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a package, the dependencies that keep the image's version whatever range it asks for."""
    unusable: Mapping[str, str] = field(default_factory=dict)
    """For a package, the versions that vLLM cannot import, and that a resolver would fall back to."""


CUDA = ("cuda",)

EXTRAS = {
    "audio": Extra(),
    "bench": Extra(),
    "runai": Extra(),
    "ray": Extra(),
    # NIXL has no CPU build. Its CUDA 13 build moves host memory without any of NVIDIA's libraries.
    "nixl": Extra(
        on_top=True,
        connectors={"nixl": "nixl"},
        left_out={"nixl-cu12": "it is NIXL's build for CUDA 12, which the image does not use"},
    ),
    # vLLM's own image overrides the OpenTelemetry caps, and is on a Python for which the numpy cap does not apply.
    "lmcache": Extra(
        CUDA,
        on_top=True,
        connectors={"lmcache": "lmcache", "cupy-cuda13x": "cupy-cuda13x"},
        ignored_ranges={"lmcache": ("numpy", "opentelemetry-api", "opentelemetry-exporter-prometheus")},
        unusable={"lmcache": "<0.4"},
    ),
    # Its libraries link libibverbs, libmlx5 and libcurl, even for transfers over TCP.
    "mooncake": Extra(
        CUDA,
        includes=("rdma",),
        debian=("libcurl4t64",),
        on_top=True,
        connectors={"mooncake-transfer-engine": "mooncake-transfer-engine-cuda13"},
    ),
    "rdma": Extra(locked=False, debian=("ibverbs-providers", "libibverbs1", "librdmacm1t64")),
    "video": Extra(locked=False, debian=("ffmpeg",)),
    "official": Extra(CUDA, includes=("lmcache", "mooncake", "nixl", "rdma", "runai", "video"), on_top=True),
}


def declared(name: str) -> Extra:
    return EXTRAS.get(name, Extra())


def with_included(names: Iterable[str]) -> list[str]:
    return sorted({each for name in names for each in (name, *with_included(declared(name).includes))})


def lock_groups(names: Iterable[str]) -> list[str]:
    """The lock files of these extras and of those that they include, without .txt."""
    return [f"extra-{name}" for name in with_included(names) if declared(name).locked]


def debian_packages(names: Iterable[str]) -> list[str]:
    return sorted({package for name in with_included(names) for package in declared(name).debian})


def left_out_by(names: Iterable[str]) -> dict[str, str]:
    return {each: why for name in with_included(names) for each, why in declared(name).left_out.items()}


def ignored_ranges(names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    chosen = map(declared, with_included(names))
    return {package: needs for extra in chosen for package, needs in extra.ignored_ranges.items()}


def refuse_unusable(versions: Mapping[str, str], pinned: Collection[str]) -> None:
    """`versions` are a resolver's choices. It has no choice for the packages that the user has `pinned`."""
    for name, extra in EXTRAS.items():
        for package, bad in extra.unusable.items():
            if package not in pinned and (version := versions.get(package)) and version in SpecifierSet(bad):
                raise ToolError(
                    f"{package} {version} is the newest that fits the image's packages, and vLLM cannot import it",
                    f"build for {extra.devices[0]} with the extra {name} (--extra {name}), which has vLLM's own "
                    f"version; or ask for {package}=={version} to get this one all the same",
                    code="addition-refused",
                )
