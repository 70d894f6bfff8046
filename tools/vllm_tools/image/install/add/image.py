"""The image as a resolver must see it."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import parse_tag, sys_tags

from vllm_tools.image.install.add.protection import Protection
from vllm_tools.image.verify.gate.dependencies import Unmet, unmet
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.facts import Facts, normalise
from vllm_tools.spec.protected import GENERIC_TRITON

_FOR_AN_EXTRA = re.compile(r";.*\bextra\b")


class Image:
    def __init__(self, python: Path, site: Path, lock_folder: Path, facts: Facts) -> None:
        self.python, self.site, self.lock_folder, self.facts = python, site, lock_folder, facts
        self.installed = self.read_installed()
        self.present = {name: dist.version for name, dist in self.installed.items()}
        self.protection = Protection(facts, dict(self.present))
        left_out = ({"triton": GENERIC_TRITON} if facts.device == "cpu" else {}) | facts.left_out
        self.left_out = {
            name: reason
            for name, reason in left_out.items()
            if name not in self.present and self.protection.guards(name)
        }
        self.versions = dict(self.present)

    def expect(self, versions: Mapping[str, str]) -> None:
        """Settle these packages on versions that are still to be installed."""
        self.present = {name: version for name, version in self.present.items() if name not in versions}
        self.versions |= versions

    def unmet(self) -> list[Unmet]:
        """The requirements that the packages installed now do not meet."""
        return list(
            unmet(Environment([self.site], self.lock_folder.with_name("image.json"), self.lock_folder))
        )

    def read_installed(self) -> dict[str, Distribution]:
        return {
            normalise(info.stem.partition("-")[0]): Distribution.at(info)
            for info in self.site.glob("*.dist-info")
        }

    def constraints(self, folder: Path) -> dict[str, str]:
        """A line for each package whose version is settled.

        What is present is tied to a stub wheel: +cpu and wheelhouse wheels are on no index, and the
        indexes' copies of the others would ask for what the image leaves out.
        """
        return {
            name: f"{name} @ {self._write_stub(name, folder).as_uri()}"
            if name in self.present
            else f"{name}=={version}"
            for name, version in self.versions.items()
        }

    def _write_stub(self, name: str, folder: Path) -> Path:
        """A wheel with no files, and only the requirements of its extras: the others are settled."""
        version = self.present[name]
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        headers = self.installed[name].metadata
        metadata += [f"Provides-Extra: {extra}" for extra in headers.get_all("Provides-Extra") or []]
        metadata += [
            f"Requires-Dist: {requirement}"
            for requirement in headers.get_all("Requires-Dist") or []
            if _FOR_AN_EXTRA.search(requirement)
            and _name(requirement) not in (*self.left_out, *self.protection.raised)
        ]
        stem = f"{name.replace('-', '_')}-{version.replace('-', '_')}"
        path = folder / f"{stem}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata) + "\n")
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            wheel.writestr(f"{stem}.dist-info/RECORD", "")
        return path


def mistagged(site: Path) -> list[str]:
    """The packages whose WHEEL file names another platform by mistake. uv would install each of them again."""
    supported = set(sys_tags())
    names = []
    for path in site.glob("*.dist-info/WHEEL"):
        tags = re.findall(
            r"^Tag: *([^\s-]+-[^\s-]+-[^\s-]+)$", path.read_text(errors="replace"), re.MULTILINE
        )
        if tags and supported.isdisjoint(tag for text in tags for tag in parse_tag(text)):
            names.append(normalise(path.parent.name.partition("-")[0]))
    return names


def skipped_requirements(dist: Distribution, protection: Protection) -> Iterator[str]:
    """What the package needs on this machine, and an installer has skipped."""
    for name, each in _needs(dist):
        if protection.skips(name) or protection.keeps_newer(name, each.specifier):
            yield name


def outgrown(dist: Distribution, protection: Protection) -> list[Requirement]:
    """The package's requirements for a newer cuBLAS or NCCL than the image's."""
    return [
        each
        for name, each in _needs(dist)
        if name in protection.raised
        and protection.installed[name] not in each.specifier
        and not protection.keeps_newer(name, each.specifier)
    ]


def _needs(dist: Distribution) -> Iterator[tuple[str, Requirement]]:
    for text in dist.requires or []:
        with suppress(ValueError):
            each = Requirement(text)
            if not each.marker or each.marker.evaluate({"extra": ""}):
                yield normalise(each.name), each


def _name(requirement: str) -> str:
    return normalise(re.split(r"[^\w.-]", requirement.strip())[0])
