"""What an image holds: layers from its history, packages from collect.py run in a container."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from vllm_images.credentials import redact
from vllm_images.engine import Engine, container_name
from vllm_tools.spec import requirements
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.secrets import hide_settings

KINDS = {"python": "Python packages", "debian": "Debian packages", "loose": "Files in no package"}
INTERPRETERS = ("python", "python3", "/usr/bin/python3")
LOCKED_ENVIRONMENT = "/opt/venv/"
# Root with one capability, so that it can read every folder and change nothing.
SANDBOX = (
    *("--network=none", "--read-only", "--user=0", "--cap-drop=ALL", "--cap-add=DAC_OVERRIDE"),
    *("--security-opt=no-new-privileges", "--pull=never", "--log-driver=none", "--no-healthcheck"),
    *("--workdir=/", "--env=LD_PRELOAD=", "--env=NVIDIA_VISIBLE_DEVICES=void"),
)
# `RUN |2 NAME=value NAME=value /bin/sh -c `: build arguments may be private, and they bury the command.
SHELL_PREFIX = re.compile(r"(?:RUN )?(?:\|\d+ .*?)?\S*\b(?:ba)?sh (?:\S+ )*?-\w*c (#\(nop\) )?")
ARGUMENTS_PREFIX = re.compile(r"^RUN \|\d+ (?:\w+=\S* )*")


@dataclass(frozen=True)
class Layer:
    command: str
    size: int


@dataclass(frozen=True)
class Item:
    """A package, or (kind `loose`) a folder's files that no package owns."""

    kind: str
    name: str
    size: int
    version: str = ""
    licences: list[str] = field(default_factory=list)
    location: str = ""
    bundled_in: str = ""
    arch: str = ""
    source: str = ""
    sha256: str = ""
    source_version: str = ""
    """Empty, like `source`, where it is the package's own."""


@dataclass(frozen=True)
class Inventory:
    image: str
    image_id: str
    distro: str
    distro_version: str
    layers: list[Layer]  # oldest first
    items: list[Item]  # largest first

    def of_kind(self, kind: str) -> list[Item]:
        """Without bundled packages, whose bytes count for the package that bundles them."""
        return [item for item in self.items if item.kind == kind and not item.bundled_in]

    @property
    def file_bytes(self) -> int:
        return sum(item.size for item in self.items)

    @property
    def layer_bytes(self) -> int:
        return sum(layer.size for layer in self.layers)

    @property
    def gaps(self) -> list[str]:
        gaps = (
            [] if self.layers else ["The engine gave no history for the image, so its layers are not listed."]
        )
        if not self.of_kind("debian"):
            gaps.append("The image has no dpkg database, so its system packages are not listed.")
        return gaps


def take_inventory(engine: Engine, image: str) -> Inventory:
    details = engine.inspect_image(image)
    if details is None:
        raise ToolError(
            f"The engine has no image named {image}.", "Build or pull it first; `docker images` lists them."
        )
    # By ID from here on, in case a build moves the tag meanwhile.
    history = read_history(engine, details["Id"])
    return assemble(image, details["Id"], history, _run_collector(engine, image, details))


def read_history(engine: Engine, image: str) -> list[dict[str, str]]:
    """Podman spells some keys in lower case and leaves empty ones out, and its socket may fail to answer."""
    listed = engine.run("history", "--no-trunc", "--human=false", "--format={{json .}}", image, check=False)
    rows = (json.loads(row) for row in listed.stdout.split("\n") if row)
    return [
        {key: str(row.get(key, row.get(key.lower(), ""))) for key in ("Size", "CreatedBy", "Comment")}
        for row in rows
    ]


def assemble(image: str, image_id: str, history: list[dict[str, str]], found: dict[str, Any]) -> Inventory:
    layers = [Layer(_command(row), int(row["Size"])) for row in reversed(history) if int(row["Size"])]
    hashes = _only_hashes(found["lock"])
    items = [Item("loose", printable(folder), size) for folder, size in found["loose"].items() if size]
    for package in found["packages"]:
        fields: dict[str, Any] = {
            key: printable(value) if isinstance(value, str) else value for key, value in package.items()
        }
        fields["licences"] = [printable(licence) for licence in package["licences"]]
        if package.get("location", "").startswith(LOCKED_ENVIRONMENT) and not package["bundled_in"]:
            fields["sha256"] = hashes.get(f"{canonicalize_name(package['name'])}=={package['version']}", "")
        items.append(Item(**fields))
    items.sort(key=lambda item: (-item.size, item.name))
    return Inventory(image, image_id, found["distro"], found["distro_version"], layers, items)


def list_python_packages(engine: Engine, image: str, details: dict[str, Any]) -> list[dict[str, Any]]:
    """Without their sizes, which take most of an inventory's time."""
    return list(_run_collector(engine, image, details, "--names")["packages"])


def _run_collector(engine: Engine, image: str, details: dict[str, Any], *arguments: str) -> dict[str, Any]:
    source = Path(__file__).with_name("collect.py").read_text(encoding="utf-8")
    reason = ""
    for python in INTERPRETERS:
        with container_name(engine, "report") as name:
            options = ("--interactive", f"--name={name}", *SANDBOX, f"--entrypoint={python}")
            command = (details["Id"], "-I", "-S", "-", *arguments)
            done = engine.run("run", *options, *command, input=source, check=False, timeout=900)
        last_error = done.stderr.strip().rpartition("\n")[2]
        if done.returncode == 0 and done.stdout.startswith('{"packages"'):
            found: dict[str, Any] = json.loads(done.stdout)
            return found
        if "exec format error" in done.stderr:
            raise ToolError(
                f"{image} is built for {details['Architecture']}, which this engine cannot run.",
                "Run the report on such a machine, or install QEMU's binfmt handlers.",
            )
        if done.returncode != 127 or "shared libraries" in done.stderr:  # else there is no such program
            said = done.stderr.strip().partition("\n")[0] if done.returncode in (125, 126) else last_error
            reason = reason or f"`{python}` exited with {done.returncode}: {printable(said) or 'no report'}"
    raise ToolError(
        f"Cannot list the packages of {image}: {reason or 'it has no `python` or `python3`'}.",
        "Use an image that has Python 3.8 or newer on its PATH. `docker history` shows any image's layers.",
        code="" if reason else "no-python",
    )


def _command(row: dict[str, str]) -> str:
    text = " ".join((row["CreatedBy"] or row["Comment"] or "(imported)").split()).removesuffix(" # buildkit")
    if shell := SHELL_PREFIX.match(text):
        text = ("" if shell[1] else "RUN ") + text[shell.end() :]
    return printable(hide_settings(redact(ARGUMENTS_PREFIX.sub("RUN ", text))))


def _only_hashes(lock: str) -> dict[str, str]:
    """The pins that have exactly one hash. With several, the lock does not say which file was installed."""
    hashes: dict[str, set[str]] = defaultdict(set)
    with suppress(ToolError):  # The gate reports a damaged lock. The report goes without its hashes.
        for entry in requirements.read({"lock": lock.encode()}, "lock"):
            hashes[f"{entry.name}=={entry.pinned}"].update(
                digest for digest in entry.hashes if len(digest) == 64
            )
    return {pin: found.pop() for pin, found in hashes.items() if len(found) == 1}


def printable(text: str) -> str:
    """An image's text must not steer the terminal."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)
