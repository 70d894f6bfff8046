"""Runs uv under the image's pins, and reads its answer."""

import os
import re
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import strip_pins
from vllm_tools.add.image import Image
from vllm_tools.add.request import HASH, Request
from vllm_tools.errors import ToolError
from vllm_tools.facts import normalise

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
        self.constraints = image.constraints(scratch)

    def uv(self, command: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        # One cache for all runs, so that nothing is fetched or built twice, and none that stays in a layer.
        environment = os.environ | {"UV_NO_CACHE": "0", "UV_CACHE_DIR": str(self.scratch / "cache")}
        options = ["--python", str(self.image.python), "--no-config", "--color=never"]
        try:
            return subprocess.run(
                ["uv", "pip", command, *options, *arguments],
                stdin=subprocess.DEVNULL,
                env=environment,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
            )
        except FileNotFoundError:
            raise ToolError("uv is not on PATH", "keep /usr/local/bin on the image's PATH") from None

    def resolve(self, freed: Collection[str] = ()) -> Resolution:
        """Resolve the request with every pin but the `freed` ones."""
        constraints = self.scratch / "constraints.txt"
        constraints.write_text(
            "\n".join(line for name, line in self.constraints.items() if name not in freed)
        )
        arguments = self.scratch / "arguments.txt"
        arguments.write_text("\n".join(self.request.requirements), encoding="utf-8", errors="replace")
        result = self.uv(
            "compile",
            *("--no-header", "--no-strip-extras", "--emit-index-url", "--emit-find-links"),
            # A freed pin serves only to explain a refusal, which is worth no download and no build.
            *([f"--only-binary={name}" for name in freed] or ["--generate-hashes"]),
            *("--constraints", constraints.as_uri()),  # uv splits a plain path here at its spaces.
            *("--", str(arguments), *map(str, self.request.files)),
        )
        if result.returncode:
            raise Unresolved(explanation(result))
        for line in result.stderr.splitlines():
            if line.startswith("warning:") and "does not contain any dependencies" not in line:
                print(re.sub(r" @ file://[^`]*", "", line), file=sys.stderr)
        return _parse(result.stdout)

    def is_stub(self, package: Package) -> bool:
        return self.scratch.name in package.requirement


def explanation(result: subprocess.CompletedProcess[str]) -> str:
    """uv's message, as lines to put under our own."""
    lines = [line for line in result.stderr.splitlines() if line.strip() and not line.startswith("warning:")]
    text = "\n".join(f"  {line.removeprefix('error: ')}" for line in lines)
    return strip_pins.CREDENTIALS.sub(r"\1****@", text)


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
