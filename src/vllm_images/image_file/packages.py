"""The packages that an image file gives by path or URL, made ready for the resolver."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename

from vllm_images.image_file import files
from vllm_images.image_file.wanted import Source, Wanted
from vllm_images.lock.resolver import Resolver
from vllm_tools.plan.additions import Local
from vllm_tools.spec.wheels import sha256


@dataclass(frozen=True)
class Package:
    name: str
    source: Source
    path: Path
    version: str = ""
    """Only a wheel's is known before the build."""

    @property
    def is_wheel(self) -> bool:
        return self.path.suffix == ".whl"

    @property
    def requirement(self) -> str:
        return f"{self.name}{self.source.extras} @ {self.path.as_uri()}"

    def record(self, replaces: bool) -> Local:
        if self.path.is_dir():
            return Local(self.source.text, self.name)
        return Local(self.source.text, self.path.name, self.version, sha256(self.path), replaces)


def gather(
    wanted: Wanted,
    resolver: Resolver,
    scratch: Path,
    earlier: Mapping[str, Local],
    is_free: Callable[[str], bool],
) -> dict[str, Package]:
    """A URL keeps the hash that it was locked with, unless its package `is_free` to move."""
    known = {local.source: local.sha256 for name, local in earlier.items() if not is_free(name)}
    packages: dict[str, Package] = {}
    for number, source in enumerate(wanted.sources):
        path = wanted.file.beside(source.text).absolute()
        if source.is_url:
            path = files.download(source.text, resolver.network, known.get(source.text, ""))
        elif path.is_dir():
            # Asking a build backend for metadata leaves files behind, so it gets a copy.
            files.copy_project(path, path := scratch / f"project-{number}")
        if path.suffix == ".whl":
            name, version, *_ = parse_wheel_filename(path.name)
            package = Package(name, source, path, str(version))
        else:
            package = Package(resolver.describe(path.as_uri())[0], source, path)
        if other := packages.get(package.name):
            raise wanted.file.fault(
                f"both {other.source.text} and {source.text} are {package.name}", "Keep one."
            )
        packages[package.name] = package
    return packages
