"""What an image holds, for `report` and `diff`: layers from its history, packages from collect.py."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name, canonicalize_version

from vllm_images import image_python
from vllm_images.credentials import redact
from vllm_images.engine import Engine, container_name, require_image
from vllm_images.report import collect
from vllm_images.report.models import HeldModel, held
from vllm_images.ui import printable
from vllm_tools.common import UV
from vllm_tools.spec import requirements
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.secrets import hide_settings

KINDS = {"python": "Python packages", "debian": "Debian packages", "loose": "Files in no package"}
LOCKED_ENVIRONMENT = "/opt/venv/"
_UV_LICENCE = "MIT OR Apache-2.0"
# Root with one capability, so that it can read every folder and change nothing.
SANDBOX = (
    *("--read-only", "--user=0", "--cap-drop=ALL", "--cap-add=DAC_OVERRIDE", "--log-driver=none"),
    *("--workdir=/", "--env=LD_PRELOAD=", "--env=NVIDIA_VISIBLE_DEVICES=void"),
)
# Instructions that make a layer even when it is empty. `docker history` does not mark those that make none.
MAKES_A_LAYER = re.compile(r"(RUN|COPY|ADD|WORKDIR)\b.*|/bin/sh -c (?!#\(nop\)).*", re.DOTALL)
# `RUN |2 NAME=value NAME=value /bin/sh -c `: build arguments may be private, and they bury the command.
SHELL_PREFIX = re.compile(r"(?:RUN )?(?:\|\d+ .*?)?\S*\b(?:ba)?sh (?:\S+ )*?-\w*c (#\(nop\) )?")
ARGUMENTS_PREFIX = re.compile(r"^RUN \|\d+ (?:\w+=\S* )*")

Locks = dict[str, dict[str, tuple[str, frozenset[str]]]]


@dataclass(frozen=True)
class Layer:
    command: str
    size: int
    digest: str = ""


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
    digest: str = ""
    """ALGORITHM:HEX of the file that was installed, which for a bundled package is the one that brought it."""
    source_version: str = ""
    """Empty, like `source`, where it is the package's own."""
    from_debian: bool = False
    """A Python package that is part of the Debian package in `bundled_in`."""
    private: bool = False
    """It is not the PyPI project of its name."""
    sboms: dict[str, str] = field(default_factory=dict)
    """The text of each SBOM that its wheel has."""


@dataclass(frozen=True)
class Inventory:
    image: str
    details: dict[str, Any]
    """What the engine says about the image."""
    distro: str
    distro_version: str
    stack: list[Layer]
    """Every layer, oldest first."""
    items: list[Item]
    """Largest first."""
    locks: Locks
    """For each install step of our Dockerfiles, the version and the hashes of each package that it installed."""
    patches: dict[str, str]
    has_python: bool = True
    receipts: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each install step's file."""
    lock_files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file of the lock that the build read. An older image does not say."""
    models: list[HeldModel] = field(default_factory=list)
    programs: list[Item] = field(default_factory=list)
    """What was taken out of a wheel that is not installed."""

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.stack if layer.size]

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
    def size(self) -> int:
        """Unpacked, unless the engine gave no history and has only the compressed size."""
        return self.layer_bytes or int(self.details["Size"])

    @property
    def gaps(self) -> list[str]:
        lacks = {
            f"The engine gave no history for {self.image}, so its layers are not listed.": self.layers,
            f"{self.image} has no dpkg database, so its system packages are not listed.": self.of_kind(
                "debian"
            ),
            f"{self.image} has no Python on its PATH, so no Python packages are listed for it.": self.has_python,
        }
        return [gap for gap, present in lacks.items() if not present]


def take_inventory(engine: Engine, image: str, sizes: bool = True) -> Inventory:
    """Without the packages' `sizes` it is quicker, and the image needs no Python."""
    details = require_image(engine, image)
    history = read_history(engine, details["Id"])
    try:
        found = image_python.ask(
            engine,
            image,
            details,
            options=SANDBOX,
            arguments=["-I", "-S", "-", *([] if sizes else ["--no-sizes"])],
            code=Path(collect.__file__).read_text(encoding="utf-8"),
            timeout=900,
            parse=lambda text: json.loads(text) if re.fullmatch(r'\{"packages".*\}\n?', text) else None,
            needs="Python 3.8 or newer",
        )
    except ToolError as error:
        if sizes or error.code != image_python.NO_PYTHON:
            raise
        return replace(assemble(image, details, history, _from_dpkg(engine, details["Id"])), has_python=False)
    return assemble(image, details, history, found)


def _from_dpkg(engine: Engine, image: str) -> dict[str, Any]:
    """The collector runs here instead, on a copy of the one file that it needs."""
    with container_name(engine, "dpkg") as name, tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "var/lib/dpkg")).mkdir(parents=True)
        engine.run("create", f"--name={name}", "--pull=never", "--entrypoint=none", image)
        engine.run("cp", f"{name}:/var/lib/dpkg/status", str(folder), check=False)
        if (folder / "status").is_symlink():  # It would lead to a file of this machine.
            (folder / "status").unlink()
        return collect.collect(root)


def read_history(engine: Engine, image: str) -> list[dict[str, str]]:
    """Podman spells some keys in lower case and leaves empty ones out, and its socket may fail to answer."""
    listed = engine.run("history", "--no-trunc", "--human=false", "--format={{json .}}", image, check=False)
    rows = (json.loads(row) for row in listed.stdout.split("\n") if row)
    return [
        {key: str(row.get(key, row.get(key.lower(), ""))) for key in ("Size", "CreatedBy", "Comment")}
        for row in rows
    ]


def layers_of(history: list[dict[str, str]], digests: list[str]) -> list[Layer]:
    """If the history does not fit the digests, sizes are counted for later layers, which overstates a pull."""
    rows = [row for row in reversed(history) if int(row["Size"]) or MAKES_A_LAYER.fullmatch(row["CreatedBy"])]
    if len(rows) != len(digests):
        rows = [row for row in rows if int(row["Size"])]
    layers = [Layer("", 0)] * (len(digests) - len(rows)) + [
        Layer(_command(row), int(row["Size"])) for row in rows
    ]
    return [
        replace(layer, digest=digest)
        for layer, digest in zip(layers, chain(digests, repeat("")), strict=False)
    ]


def _with_origins(packages: list[dict[str, Any]], locks: Locks, plan: dict[str, Any]) -> Iterator[Item]:
    # With several hashes, a lock does not say which file was installed.
    digests = {
        (name, canonicalize_version(version)): digest if ":" in digest else f"sha256:{digest}"
        for pins in locks.values()
        for name, (version, hashes) in pins.items()
        for digest in hashes
        if len(hashes) == 1 and re.fullmatch(r"(sha384:.{32}|sha512:.{64})?[0-9a-f]{64}", digest)
    }
    by_name: dict[str, str] = {}  # The collector lists a package before those that it bundles.
    for package in packages:
        fields: dict[str, Any] = {
            key: printable(value) if isinstance(value, str) else value for key, value in package.items()
        }
        fields["licences"] = [printable(licence) for licence in package["licences"]]
        name, from_file = canonicalize_name(package["name"]), fields.pop("from_file", False)
        is_locked = package.get("location", "").startswith(LOCKED_ENVIRONMENT)
        if is_locked and package["bundled_in"]:
            fields["digest"] = by_name.get(package["bundled_in"], "")
        elif is_locked:
            digest = digests.get((name, canonicalize_version(package["version"])), "")
            fields["digest"] = by_name[package["name"]] = digest
            # Other projects install public packages from files, so this counts only in an image of ours.
            # A URL does not count, because a pylock.toml gives one for every package.
            added_from_file = from_file and plan and name not in plan.get("packages", ())
            fields["private"] = bool(
                fields.get("private") or name in plan.get("private", ()) or added_from_file
            )
        yield Item(**fields)


def assemble(
    image: str, details: dict[str, Any], history: list[dict[str, str]], found: dict[str, Any]
) -> Inventory:
    locks = {name: _pins(text) for name, text in found["locks"].items()}
    plan = _plan(found.get("plan", ""))
    items = [Item("loose", printable(folder), size) for folder, size in found["loose"].items() if size]
    items += _with_origins(found["packages"], locks, plan)
    uv = Item(
        "python",
        "uv",
        0,
        plan.get("uv", ""),
        [_UV_LICENCE],
        str(UV.parent),
        digest=f"sha256:{found.get('uv')}",
    )
    items.sort(key=lambda item: (-item.size, item.name))
    layers = layers_of(history, details.get("RootFS", {}).get("Layers") or [])
    return Inventory(
        image=image,
        details=details,
        distro=found["distro"],
        distro_version=found["distro_version"],
        stack=layers,
        items=items,
        locks=locks,
        patches=_patches(found["record"]),
        receipts={
            f"{name}.txt": hashlib.sha256(text.encode()).hexdigest() for name, text in found["locks"].items()
        },
        lock_files=plan.get("lock", {}),
        models=held(details, found.get("models", {}), found.get("adapters", "")),
        programs=[uv] if uv.version and found.get("uv") else [],
    )


def _command(row: dict[str, str]) -> str:
    text = " ".join((row["CreatedBy"] or row["Comment"] or "(imported)").split()).removesuffix(" # buildkit")
    if shell := SHELL_PREFIX.match(text):
        text = ("" if shell[1] else "RUN ") + text[shell.end() :]
    return printable(hide_settings(redact(ARGUMENTS_PREFIX.sub("RUN ", text))))


def _pins(lock: str) -> dict[str, tuple[str, frozenset[str]]]:
    with suppress(ToolError):  # The gate reports a damaged lock. The inventory goes without it.
        entries = requirements.read({"lock": lock.encode()}, "lock")
        return {entry.name: (entry.pinned or "", entry.hashes) for entry in entries}
    return {}


def _plan(plan_json: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError):  # The gate reports a damaged one.
        return dict(json.loads(plan_json))
    return {}


def _patches(image_json: str) -> dict[str, str]:
    with suppress(ValueError, LookupError, TypeError):
        return {patch["name"]: f"sha256:{patch['sha256']}" for patch in json.loads(image_json)["patches"]}
    return {}
