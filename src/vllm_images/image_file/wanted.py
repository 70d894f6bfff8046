"""The Python packages that an image file asks for, and the stamp that says whether its lock is up to date."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_images.image_file.model import ImageFile
from vllm_tools.plan.wheelhouse import read_wheelhouse
from vllm_tools.spec.extras import lock_groups
from vllm_tools.spec.files import read_bytes
from vllm_tools.spec.platform import PYTHON_VERSION
from vllm_tools.spec.requirements import Entry, read_file
from vllm_tools.spec.wheels import file_name, fit, sha256

ARCHIVES = (".whl", ".tar.gz", ".zip")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


@dataclass(frozen=True)
class Source:
    """A package that is given by path or URL."""

    text: str
    extras: str = ""
    """With their brackets."""

    @property
    def is_url(self) -> bool:
        return "://" in self.text

    @property
    def filename(self) -> str:
        return file_name(self.text) if self.is_url else Path(self.text).name


@dataclass(frozen=True)
class Wanted:
    file: ImageFile
    entries: list[Entry]
    sources: list[Source]
    overrides: list[Entry]
    build_tools: list[Entry]
    constraints: list[Entry]
    """From the -c lines of the requirements files."""

    @property
    def own_triton(self) -> bool:
        return any(source.filename.startswith("triton-") for source in self.sources)

    @property
    def groups(self) -> list[str]:
        """The stock lock's files that vllm-openai installs."""
        return ["runtime", *lock_groups(self.file.listed("extras"))]

    def stamp(self) -> dict[str, Any]:
        """All that the lock depends on, by the key that it comes from."""
        packages = list(map(_stamped, self.entries))
        packages += [f"{each.text}{each.extras} {self._digest(each)}".strip() for each in self.sources]
        return {
            "arch": self.file.arch,
            "latest": self.file.follows_latest,
            "extras": sorted(set(self.file.listed("extras"))),
            "packages": sorted(set(packages)),
            "overrides": sorted(str(entry.requirement) for entry in self.overrides),
            "unprotect": sorted(set(self.file.listed("unprotect"))),
            "build-tools": sorted(str(entry.requirement) for entry in self.build_tools),
            "constraints": sorted(set(map(_stamped, self.constraints))),
        }

    def _digest(self, source: Source) -> str:
        """A folder counts by the files that declare its dependencies, so that its code can change freely."""
        if source.is_url:
            return ""
        if (path := self.file.beside(source.text)).is_file():
            return sha256(path)
        declaring = [*(path / name for name in _PROJECT_FILES), *sorted(path.glob("requirements*.txt"))]
        lines = [read_bytes(each, "bad-image-file").splitlines() for each in declaring if each.is_file()]
        return hashlib.sha256(repr(lines).encode()).hexdigest()


def _stamped(entry: Entry) -> str:
    return " ".join([str(entry.requirement), *sorted(entry.hashes)])


def _entry(file: ImageFile, key: str, text: str) -> Entry:
    try:
        return Entry(Requirement(text), frozenset(), f"{file.path}, `{key}`,")
    except (InvalidRequirement, RecursionError):
        raise file.fault(
            f"{text[:200]!r} in `{key}` is not a requirement",
            "Write it as in requirements.txt, such as 'timm>=1'. A path starts with ./ and goes in `packages`.",
        ) from None


def _checked(file: ImageFile, source: Source) -> Source:
    path, name = file.beside(source.text), source.filename
    if source.is_url and not (source.text.startswith(("http://", "https://")) and name.endswith(ARCHIVES)):
        raise file.fault(
            f"{source.text} is not the HTTP address of a wheel or an sdist, so it has no hash to lock",
            "Give the URL of an archive, or check the project out and name its folder.",
        )
    if name.endswith(".whl") and fit(name, file.arch) is None:
        raise file.fault(
            f"{name} is not a wheel for CPython {PYTHON_VERSION} on Linux {file.arch}",
            "Supply such a wheel, under the name that it was published with.",
        )
    is_project = any((path / each).is_file() for each in _PROJECT_FILES[:2])
    if not (source.is_url or is_project or (path.is_file() and name.endswith(ARCHIVES))):
        raise file.fault(
            f"{source.text} is not a wheel, an sdist, or a folder with pyproject.toml or setup.py",
            "Paths are relative to the image file.",
        )
    return source


def _from_files(file: ImageFile) -> Iterator[Entry]:
    for entry in (entry for path in file.files("requirements") for entry in read_file(path, is_users=True)):
        hashes = frozenset(digest for digest in entry.hashes if ":" not in digest)
        if entry.hashes and not hashes:
            cause = f"{entry.where} has no SHA-256 hash of {entry.name}, and a lock holds no other kind"
            raise file.fault(cause, "Give the hash as --hash=sha256:DIGEST.")
        if entry.constraint and entry.requirement.url:
            raise file.fault(f"{entry.where} is a constraint with a URL", "Put the URL in `packages`.")
        yield replace(entry, hashes=hashes)


def read_wanted(file: ImageFile) -> Wanted:
    entries, sources = list(_from_files(file)), []
    for text in file.listed("packages"):
        location, extras = re.findall(r"(.*?)(\[[\w\s,.-]*\])?$", text.strip())[0]
        named_url = re.match(r"[\w.-]+(\[.*\])?\s*@", text)
        if not named_url and (location.startswith(".") or "/" in location or location.endswith(ARCHIVES)):
            sources.append(Source(location, extras))
        else:
            entries.append(_entry(file, "packages", text))
    overrides = [_entry(file, "overrides", text) for text in file.listed("overrides")]
    for entry in overrides:
        if not entry.requirement.specifier:
            raise file.fault(
                f"the override of {entry.name} names no version",
                f"Write {entry.name}==VERSION. A wheel's path or URL goes in `packages`.",
            )
    entries = [entry for entry in entries if entry.applies_to(file.arch)]
    for each in (entry.requirement for entry in entries):
        if each.url:
            sources.append(Source(each.url, f"[{','.join(sorted(each.extras))}]" if each.extras else ""))
    if folder := file.keys.get("wheelhouse"):
        wheels = read_wheelhouse(file.beside(folder), file.arch).values()
        sources += [Source(f"{folder.rstrip('/')}/{Path(pin.url).name}") for pin in wheels]
    return Wanted(
        file,
        [entry for entry in entries if not (entry.requirement.url or entry.constraint)],
        [_checked(file, source) for source in dict.fromkeys(sources)],
        [entry for entry in overrides if entry.applies_to(file.arch)],
        [_entry(file, "build-tools", text) for text in file.listed("build-tools")],
        [entry for entry in entries if entry.constraint],
    )


def unprotected(file: ImageFile) -> list[str]:
    """Patterns for the protected packages that the file may change."""
    return ["*" if name == "all" else canonicalize_name(name) for name in file.listed("unprotect")]
