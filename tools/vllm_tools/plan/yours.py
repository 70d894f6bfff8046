"""Plans the last layers: an image file's packages or WITH's, and the added Debian packages and certificates."""

import shutil
from pathlib import Path

from vllm_tools.plan.additions import Local
from vllm_tools.plan.choices import Choices
from vllm_tools.plan.downloads import Download
from vllm_tools.plan.slices import added_slices
from vllm_tools.plan.steps import write_json, write_step
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import ignored_ranges
from vllm_tools.spec.facts import Facts
from vllm_tools.spec.requirements import Pin
from vllm_tools.spec.wheels import sha256
from vllm_tools.steps import FILES


def _located(local: Local, context: Path) -> Path:
    source = context / "packages" / local.file
    if not (source.is_file() and sha256(source) == local.sha256 if local.sha256 else source.is_dir()):
        raise ToolError(
            f"the `additions` context lacks packages/{local.file}, or it is not the locked {local.source}",
            "build with `vllm-images build`, or with the line that its --print gives",
            code="stale-lock",
        )
    return source


def _with(choices: Choices, runtime: list[Pin], folder: Path) -> None:
    """No index has the wheelhouse's wheels or triton-cpu, so the gate checks what is asked of those."""
    facts = choices.facts()
    elsewhere = {*choices.wheelhouse, *(pin.name for pin in runtime if pin.origin == "url")}
    elsewhere |= {*facts["left_out"], *(["triton"] if choices.device == "cpu" else [])}
    versions = {"vllm": choices.vllm_version} | {pin.name: pin.version for pin in runtime}
    inputs = {
        "requirements": choices.requirements,
        "index": choices.arguments["PYPI_INDEX"],
        "pins": {
            name: version.partition("+")[0] for name, version in versions.items() if name not in elsewhere
        },
        "excluded": sorted(elsewhere),
        "ignored_ranges": ignored_ranges(choices.extras),
        "facts": Facts.of_lock(choices.device, facts["left_out"])
        ._replace(arch=choices.arch, extras=choices.extras)
        ._asdict(),
    }
    write_json(
        write_step("resolve", folder) / "with.json", inputs if choices.requirements else {"requirements": []}
    )


def write_yours(
    choices: Choices, runtime: list[Pin], context: Path, python: Download, debian: Download
) -> None:
    additions, groups = choices.additions, added_slices(choices)
    local = {name: each for name, each in additions.local.items() if not each.replaces}
    groups["additions"] += [
        Pin(name, each.version, (each.sha256,), "wheelhouse", str(_located(each, context)))
        for name, each in local.items()
        if name not in additions.build_tools
    ]
    folders = {name: python.group(name, pins) for name, pins in groups.items()}
    for name in local.keys() & additions.build_tools.keys():
        source = _located(local[name], context)
        copy = shutil.copytree if source.is_dir() else shutil.copyfile
        copy(source, folders[f"sources/{name}/source"] / FILES / source.name)
    write_step("build_additions", python.folder / "out/sources", {"names": list(additions.build_tools)})
    overrides = {name: each["version"] for name, each in additions.overrides.items()}
    write_step("add", folders["additions"], {"overrides": overrides})
    _with(choices, runtime, python.folder)
    layer = debian.layer("debian", [], choices.debian)
    if (context / "certificates").is_dir():
        shutil.copytree(context / "certificates", layer / "certificates", copy_function=shutil.copyfile)
