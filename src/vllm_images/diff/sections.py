"""What is compared of one image. It may be anyone's."""

import hashlib
import json
from typing import Any

from packaging.utils import canonicalize_name

from vllm_images.engine import variables_of
from vllm_images.report.inventory import Inventory
from vllm_tools.spec import secrets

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


def sections(inventory: Inventory) -> dict[str, dict[str, str]]:
    """A Python package that is installed in several environments has all its versions."""
    python: dict[str, set[str]] = {}
    for item in inventory.of_kind("python"):
        python.setdefault(canonicalize_name(item.name), set()).add(item.version)
    found = {
        "python": {name: ", ".join(sorted(versions)) for name, versions in python.items()},
        "debian": {item.name: item.version for item in inventory.of_kind("debian")},
        "patches": inventory.patches,
        "models": {
            each.role: f"{each.name}@{each.commit[:12]}".removesuffix("@") + f", files {each.sha256[:12]}"
            for each in inventory.models
        },
        **_configuration(inventory.details.get("Config") or {}),
    }
    found["settings"]["Architecture"] = inventory.details["Architecture"]
    return found


def _hidden(name: str, value: str) -> str:
    """Enough to tell whether a secret has changed, and too little to find it by."""
    digest = hashlib.scrypt(json.dumps(value).encode(), salt=json.dumps(name).encode(), n=2**10, r=8, p=1)
    return f"(hidden, {digest.hex()[:4]})"


def _configuration(config: dict[str, Any]) -> dict[str, dict[str, str]]:
    """An image's labels, variables and settings. They are meant for a pull request, so no secret is among them."""
    variables = variables_of(config)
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
