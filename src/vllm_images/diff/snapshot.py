"""What is compared of one image. It may be anyone's."""

import hashlib
import io
import json
import re
import subprocess
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from packaging.utils import canonicalize_name

from vllm_images.engine import Engine, container_name, image_size, require_image
from vllm_images.report.collect import headers
from vllm_images.report.inventory import list_python_packages, read_history
from vllm_tools.spec import secrets
from vllm_tools.spec.errors import ToolError

_SETTINGS = (
    "User",
    "Entrypoint",
    "Cmd",
    "WorkingDir",
    "ExposedPorts",
    "Volumes",
    "Healthcheck",
    "StopSignal",
)
# Instructions that make a layer even when it is empty. `docker history` does not mark those that make none.
_MAKES_A_LAYER = re.compile(r"(RUN|COPY|ADD|WORKDIR)\b.*|/bin/sh -c (?!#\(nop\)).*", re.DOTALL)


@dataclass(frozen=True)
class Snapshot:
    image: str
    size: int
    layers: list[tuple[str, int]]
    """Each layer's digest and unpacked size, from the base up."""
    sections: dict[str, dict[str, str]]
    gaps: list[str]


def _read(engine: Engine, container: str, path: str) -> str:
    """Empty if the image has no such file."""
    command = engine.command("cp", f"{container}:{path}", "-")
    copied = subprocess.run(command, env=engine.env, capture_output=True)
    if copied.returncode:
        return ""
    with tarfile.open(fileobj=io.BytesIO(copied.stdout)) as archive:
        streams = (archive.extractfile(member) for member in archive if member.isfile())
        return b"".join(stream.read() for stream in streams if stream).decode(errors="replace")


def _debian(status: str) -> dict[str, str]:
    packages = (headers(paragraph) for paragraph in status.split("\n\n"))
    return {
        p["Package"]: p.get("Version", "") for p in packages if p.get("Status", "").endswith(" installed")
    }


def _python(packages: list[dict[str, Any]]) -> dict[str, str]:
    """A package that is installed in several environments has all its versions."""
    found: dict[str, set[str]] = {}
    for package in packages:
        found.setdefault(canonicalize_name(package["name"]), set()).add(package["version"])
    return {name: ", ".join(sorted(versions)) for name, versions in found.items()}


def _patches(image_json: str) -> dict[str, str]:
    with suppress(ValueError, LookupError, TypeError):
        return {patch["name"]: f"sha256:{patch['sha256']}" for patch in json.loads(image_json)["patches"]}
    return {}


def _hidden(name: str, value: str) -> str:
    """Enough to tell whether a secret has changed, and too little to find it by."""
    digest = hashlib.scrypt(json.dumps(value).encode(), salt=json.dumps(name).encode(), n=2**10, r=8, p=1)
    return f"(hidden, {digest.hex()[:4]})"


def configuration(config: dict[str, Any]) -> dict[str, dict[str, str]]:
    """An image's labels, variables and settings. They are meant for a pull request, so no secret is among them."""
    variables = dict(entry.partition("=")[::2] for entry in config.get("Env") or [])
    labels = config.get("Labels") or {}
    entrypoint, command = (config.get(key) or [] for key in ("Entrypoint", "Cmd"))
    # A Dockerfile may have expanded a secret into a value with an innocent name.
    known = secrets.secret_values(labels | variables, [*entrypoint, *command])

    def shown(name: str, value: str) -> str:
        secret = secrets.is_secret(name, value) or any(each in value for each in known)
        return _hidden(name, value) if secret else value

    def shown_words(words: list[str]) -> list[str]:
        pairs = zip(words, secrets.hide_options(words), strict=True)
        return [
            shown("", word) if safe == word else safe.removesuffix(secrets.HIDDEN) + _hidden("", word)
            for word, safe in pairs
        ]

    # The entrypoint may end with the option whose value starts the command.
    words = shown_words([*entrypoint, *command])
    config = config | {"Entrypoint": words[: len(entrypoint)], "Cmd": words[len(entrypoint) :]}
    if check := config.get("Healthcheck"):
        config["Healthcheck"] = check | {"Test": shown_words(check.get("Test") or [])}
    settings = {key: config[key] for key in _SETTINGS if config.get(key)}
    return {
        "labels": {name: shown(name, value) for name, value in labels.items()},
        "variables": {name: shown(name, value) for name, value in variables.items()},
        "settings": {
            key: each if isinstance(each, str) else json.dumps(each) for key, each in settings.items()
        },
    }


def layer_sizes(history: list[dict[str, str]], count: int) -> list[int]:
    """If the history does not fit the layers, sizes are counted for later ones, which overstates a pull."""
    rows = [(int(row["Size"]), row["CreatedBy"]) for row in reversed(history)]
    sizes = [size for size, step in rows if size or _MAKES_A_LAYER.fullmatch(step)]
    if len(sizes) != count:
        sizes = [size for size in sizes if size]
    return [0] * (count - len(sizes)) + sizes


def take_snapshot(engine: Engine, image: str) -> Snapshot:
    details = require_image(engine, image)
    config, digests, gaps = details.get("Config") or {}, details["RootFS"].get("Layers") or [], []
    with container_name(engine, "diff") as container:
        engine.run("create", f"--name={container}", "--pull=never", "--entrypoint=none", details["Id"])
        debian = _debian(_read(engine, container, "/var/lib/dpkg/status"))
        patches = _patches(_read(engine, container, "/opt/vllm-images/image.json"))
    if not debian:
        gaps.append(f"{image} has no dpkg database, so its system packages are not listed.")
    try:
        python = _python(list_python_packages(engine, image, details))
    except ToolError as error:
        if error.code != "no-python":
            raise
        python = {}
        gaps.append(f"{image} has no Python on its PATH, so no Python packages are listed for it.")
    sections = {"python": python, "debian": debian, "patches": patches, **configuration(config)}
    sections["settings"]["Architecture"] = details["Architecture"]
    sizes = layer_sizes(read_history(engine, details["Id"]), len(digests))
    size = image_size(engine, details["Id"]) or sum(sizes)
    return Snapshot(image, size, list(zip(digests, sizes, strict=False)), sections, gaps)
