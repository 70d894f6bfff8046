"""Fills the folders of the steps that add the user's packages and certificates in the last layers."""

import shutil
from pathlib import Path
from typing import Any

from vllm_tools.build.index import sha256
from vllm_tools.errors import ToolError
from vllm_tools.plan.additions import Local
from vllm_tools.plan.choices import Choices
from vllm_tools.spec.requirements import Pin


def _entry(pin: Pin) -> dict[str, Any]:
    return {"name": pin.name, "version": pin.version, "hashes": pin.hashes}


def _copy(local: Local, context: Path, folder: Path) -> None:
    source = context / "packages" / local.file
    if not (source.is_file() and sha256(source) == local.sha256 if local.sha256 else source.is_dir()):
        raise ToolError(
            f"the `additions` context lacks packages/{local.file}, or it is not the locked {local.source}",
            "build with `vllm-images build`, or with the line that its --print gives",
            code="stale-lock",
        )
    folder.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, folder / source.name)


def late_inputs(choices: Choices, context: Path, plan: Path) -> dict[str, dict[str, Any]]:
    """Copy the context's files into the steps' folders, and give each step's slice.json."""
    additions = choices.additions
    built = additions.build_tools
    downloads = {"wheels": [_entry(pin) for name, pin in additions.pins.items() if name not in built]}
    for name, tools in built.items():
        downloads[f"sources/{name}/tools"] = [_entry(pin) for pin in tools]
        downloads[f"sources/{name}/source"] = [_entry(additions.pins[name])] if name in additions.pins else []
    for name, local in additions.local.items():
        if not local.replaces:
            _copy(
                local,
                context,
                plan / (f"additions-build/local/{name}" if name in built else "additions/wheels"),
            )
    if (context / "certificates").is_dir():
        shutil.copytree(context / "certificates", plan / "debian/certificates", copy_function=shutil.copyfile)
    return {
        "debian-download": {"packages": choices.debian},
        "debian": {"packages": choices.debian},
        "additions-download": {"arch": choices.arch, "folders": downloads},
        "additions-build": {"names": list(built)},
        "additions": {"overrides": {name: each["version"] for name, each in additions.overrides.items()}},
    }
