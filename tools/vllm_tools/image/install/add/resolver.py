"""Runs uv under the image's pins, and reads its answer."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import strip_pins
from vllm_tools.image.install.add.image import Image
from vllm_tools.image.install.add.request import HASH, Request, stdin_for
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import ignored_ranges
from vllm_tools.spec.facts import IMAGE_JSON, normalise
from vllm_tools.spec.secrets import hide

_NAMED = re.compile(r"(?P<name>[\w.-]+)(?:\[(?P<extras>[^]]*)\])?(?:==(?P<version>\S+)| @ .+)")


@dataclass
class Package:
    name: str
    requirement: str
    version: str  # Empty for a path or URL.
    extras: str
    hashes: list[str] = field(default_factory=list)
    parents: list[str] = field(default_factory=list)
    requested: bool = False


@dataclass
class Resolution:
    packages: dict[str, Package]
    options: list[str]  # Indexes and --find-links, the user's files' included.


class Unresolved(Exception):
    """Holds uv's own explanation."""


class Resolver:
    def __init__(self, request: Request, image: Image, scratch: Path) -> None:
        self.request, self.image, self.scratch = request, image, scratch
        self.overrides: list[str] = []
        self.excluded: list[str] = []

    @property
    def _configuration(self) -> str:
        """The option that keeps any uv.toml out of a resolution, and the ranges that the image's extras ignore."""
        cuts = [
            f'{{ package = {{ name = "{name}" }}, dependencies = {json.dumps(needs)} }}'
            for name, needs in ignored_ranges(self.image.facts.extras).items()
        ]
        settings = [f"exclude-dependencies = [{', '.join(cuts)}]"]
        return f"--config-file={self.write('uv.toml', settings)}" if cuts else "--no-config"

    @property
    def constraints(self) -> dict[str, str]:
        return self.image.constraints(self.scratch)

    def write(self, name: str, lines: Iterable[str]) -> Path:
        path = self.scratch / name
        path.write_text("\n".join(lines), encoding="utf-8", errors="replace")
        return path

    def settings(self, constraints: Iterable[str]) -> list[str]:
        """The options that bound a resolution. They are URLs, because uv splits a plain path at its spaces."""
        files = [("constraints", self.write("constraints.txt", constraints))]
        files += [("constraints", path.absolute()) for path in self.request.constraints]
        for option, lines in (("overrides", self.overrides), ("excludes", self.excluded)):
            files += [(option, self.write(f"{option}.txt", lines))] if lines else []
        return [f"--{option}={path.as_uri()}" for option, path in files]

    def sources(self) -> list[str]:
        return [str(self.write("arguments.txt", self.request.requirements)), *map(str, self.request.files)]

    def uv(self, command: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        # One cache for all runs, so that nothing is fetched or built twice, and none that stays in a layer.
        environment = os.environ | {"UV_NO_CACHE": "0", "UV_CACHE_DIR": str(self.scratch / "cache")}
        options = ["--python", str(self.image.python), self._configuration, "--color=never"]
        try:
            with stdin_for([*self.request.files, *self.request.constraints]).open("rb") as stdin:
                return subprocess.run(
                    [_real_uv(), "pip", command, *options, *arguments],
                    stdin=stdin,
                    env=environment,
                    close_fds=False,  # A file may be named as /dev/fd/N.
                    capture_output=True,
                    encoding="utf-8",
                    errors="replace",
                )
        except FileNotFoundError:
            raise ToolError("uv is not on PATH", "keep /usr/local/bin on the image's PATH") from None

    def resolve(self, freed: Collection[str] = ()) -> Resolution:
        """Resolve the request with every pin but the `freed` ones."""
        result = self.uv(
            "compile",
            *("--no-header", "--no-strip-extras", "--emit-index-url", "--emit-find-links"),
            *([] if freed else ["--emit-build-options"]),
            # A freed pin serves only to explain a refusal, which is worth no download and no build.
            *([f"--only-binary={name}" for name in freed] or ["--generate-hashes"]),
            *self.settings(line for name, line in self.constraints.items() if name not in freed),
            *("--", *self.sources()),
        )
        if result.returncode:
            raise Unresolved(explanation(result))
        for line in result.stderr.splitlines():
            if line.startswith("warning:") and "does not contain any dependencies" not in line:
                print(re.sub(r" @ file://[^`]*", "", line), file=sys.stderr)
        resolution = _parse(result.stdout)
        resolution.options = [
            f"--find-links {self.request.folder_named(option.partition(' ')[2])}"
            if option.startswith("--find-links ")
            else option
            for option in resolution.options
        ]
        if self.request.has_no_index():  # uv obeys this option of a file, and does not repeat it.
            kept = [option for option in resolution.options if "index-url" not in option.split()[0]]
            resolution.options = ["--no-index", *kept]
        return resolution

    def is_stub(self, package: Package) -> bool:
        return self.scratch.name in package.requirement


def _real_uv() -> str:
    """The image's own uv, where there is one. vllm-add makes its own checks, so it has no use for the guard."""
    return "/usr/local/bin/uv" if IMAGE_JSON.exists() else "uv"


def explanation(result: subprocess.CompletedProcess[str]) -> str:
    """uv's message, as lines to put under our own."""
    lines = [line for line in result.stderr.splitlines() if line.strip() and not line.startswith("warning:")]
    text = "\n".join(f"  {line.removeprefix('error: ')}" for line in lines)
    return hide(text)


def _parse(text: str) -> Resolution:
    resolution = Resolution({}, [])
    # An entry is a line and the indented lines after it: its hashes, then who asks for it.
    for head, body in re.findall(r"^([^\s#].*)((?:\n +.*)*)", text, re.MULTILINE):
        if head.startswith("--"):
            resolution.options.append(head)
            continue
        requirement = head.removesuffix("\\").strip()
        named = _NAMED.fullmatch(requirement)
        name = normalise(named["name"]) if named else strip_pins.name_in_location(requirement) or requirement
        askers = [asker for asker in re.findall(r"^ +# +(?:via\b *)?(.*)", body, re.MULTILINE) if asker]
        resolution.packages[name] = Package(
            name,
            requirement,
            version=(named and named["version"]) or "",
            extras=(named and named["extras"]) or "",
            hashes=HASH.findall(body),
            parents=askers,
            requested=any(asker.startswith("-r") for asker in askers),
        )
    for package in resolution.packages.values():  # uv also lists files, and folders that have no name here.
        package.parents = [parent for parent in package.parents if parent in resolution.packages]
    return resolution
