"""Running `uv pip compile` for the image's Python and one architecture."""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from vllm_images.network import Network
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import PYTHON_FULL_VERSION
from vllm_tools.spec.requirements import Pin

from .model import MANYLINUX, Pins, versions

# A package from a file has its URL in place of a version.
_PIN = re.compile(r"^([\w.-]+)(?:==(\S+)| @ \S+)(?: +# via (.*))?$", re.MULTILINE)
_LIMITS = ("-c ", "--override ")
# Any other UV_ variable could change the result, which must depend on the inputs alone.
_UV_VARIABLES_KEPT = ("UV_CACHE_DIR", "UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES")


def _text(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def exact(pinned: Mapping[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in pinned.items()]


def _label(via: str) -> str:
    """uv names the input file of a direct requirement; a lock names the part of vLLM that it stands for."""
    if not via.startswith("-r "):
        return via
    group = via.removeprefix("-r ").removesuffix(".in").removeprefix("extra-")
    return "vllm" if group == "runtime" else f"vllm[{group}]"


def _askers(via: str) -> frozenset[str]:
    return frozenset(_label(each) for each in via.split(", ") if each and not each.startswith(_LIMITS))


class NoSolution(ToolError):
    def __init__(self, arch: str, said: str) -> None:
        super().__init__(
            f"The requirements cannot all be met on {arch}. uv says:\n{said}",
            "Ask for a version that they allow, change them in a checkout and lock it with --source, "
            "or name the package with a reason in requirements/inputs/left-out.toml.",
            code="no-solution",
        )
        self.said = said


@dataclass(frozen=True)
class Resolver:
    network: Network
    arch: str
    # Many mirrors send no cache headers, and uv then fetches every page again for each run.
    cache_first: bool = False

    def resolve(
        self,
        groups: Mapping[str, Sequence[str]],
        *,
        constraints: Sequence[str] = (),
        preferences: Mapping[str, str] = {},
        excluded: Iterable[str] = (),
        cut: Mapping[str, Sequence[str]] = {},
        overrides: Sequence[str] = (),
    ) -> Pins:
        """Resolve `groups` together, without `excluded`. Each package in `cut` loses those dependencies."""
        excludes = [json.dumps(name) for name in excluded]
        excludes += [
            f"{{ package = {{ name = {json.dumps(name)} }}, dependencies = {json.dumps(list(dropped))} }}"
            for name, dropped in cut.items()
        ]
        inputs = {f"{group}.in": _text(lines) for group, lines in groups.items()}
        files = {
            **inputs,
            "uv.toml": f"exclude-dependencies = [{', '.join(excludes)}]",
            "pins.txt": _text(constraints),
            "overrides.txt": _text(overrides),
            # uv prefers the versions that it finds in its output file.
            "out.txt": _text(exact(preferences)),
        }
        options = ["-c", "pins.txt", "--override", "overrides.txt", "--annotation-style=line"]
        return {
            name: Pin(name, version, via=_askers(via))
            for name, version, via in _PIN.findall(self._compile(files, [*inputs, *options], "out.txt"))
        }

    def describe(self, requirement: str) -> tuple[str, str]:
        """The name and version that `requirement` selects on its own. A folder's version may be empty."""
        (package,) = self._listing([requirement])
        return package["name"], package.get("version", "")

    def _listing(self, requirements: Iterable[str]) -> list[dict[str, Any]]:
        files = {"all.in": _text(requirements), "uv.toml": ""}
        return list(
            tomllib.loads(self._compile(files, ["all.in", "--no-deps"], "pylock.toml")).get("packages", [])
        )

    def hashed(self, pins: Pins) -> Pins:
        """`pins` with the hashes of the wheels that install in the image, or of the sdist if none does."""
        found = {}
        for package in self._listing(exact(versions(pins))):
            name, wheels = package["name"], package.get("wheels")
            digests = frozenset(file["hashes"]["sha256"] for file in wheels or [package["sdist"]])
            found[name] = replace(pins[name], hashes=digests, sdist_only=not wheels)
        return found

    def _compile(self, files: Mapping[str, str], arguments: Sequence[str], output: str) -> str:
        with tempfile.TemporaryDirectory(prefix="vllm-images-lock-") as scratch:
            for name, text in {**files, "netrc": self.network.netrc}.items():
                Path(scratch, name).write_text(text, "utf-8")
            env = {k: v for k, v in os.environ.items() if not k.startswith("UV_") or k in _UV_VARIABLES_KEPT}
            env |= {"UV_DEFAULT_INDEX": self.network.index_url, "NETRC": str(Path(scratch, "netrc"))}
            if self.network.ca_file:
                env["SSL_CERT_FILE"] = str(self.network.ca_file)
            command = [
                *(find_uv_bin(), "pip", "compile", *arguments, f"--output-file={output}"),
                *(f"--python-version={PYTHON_FULL_VERSION}", f"--python-platform={self.arch}-{MANYLINUX}"),
                *(f"--python={sys.executable}", "--no-python-downloads", "--config-file=uv.toml"),
                *("--no-header", "--quiet", "--color=never"),
            ]
            for mode in (["--offline"], []) if self.cache_first else ([],):
                done = subprocess.run([*command, *mode], cwd=scratch, env=env, capture_output=True, text=True)
                if done.returncode == 0:
                    return Path(scratch, output).read_text("utf-8")
            raise self._failure(done.stderr.strip())

    def _failure(self, said: str) -> ToolError:
        if "No solution found" in said:
            return NoSolution(self.arch, said)
        return ToolError(
            f"uv could not resolve the requirements for {self.arch}. It says:\n{said}",
            "Check that the package index answers and serves what is named above, then try again.",
        )
