"""Turns an image file and its lock into a build request. What the user gave as a flag wins."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_images.build.request import Request, dockerfile
from vllm_images.image_file import base_key, files, model_table, repository
from vllm_images.image_file.check import current_record, stale
from vllm_images.image_file.model import FLAGS, ImageFile
from vllm_images.image_file.wanted import read_wanted
from vllm_images.network import host_network
from vllm_tools.plan.wheelhouse import read_wheelhouse


def _with_options(request: Request, file: ImageFile) -> Request:
    """A key for another device is passed over, so that one file can serve both."""
    fields: dict[str, Any] = {}
    for key, option in FLAGS.items():
        unset = request.value(option) in (None, False, "auto", [])
        if (
            key in file.keys
            and key not in ("apt", "release", "wheelhouse")
            and unset
            and request.device in option.devices
        ):
            value = file.beside(file.keys[key]) if option.context else file.keys[key]
            fields[option.name] = value
    return replace(request, **fields)


def _dockerfile_with_variables(device: str, names: list[str]) -> Path:
    """buildx has no flag for a variable. Each value arrives as a build argument, and so is never parsed."""
    lines = "".join(f"ARG IMAGE_ENV_{name}\nENV {name}=$IMAGE_ENV_{name}\n" for name in names)
    text = re.sub(r"^(?=RUN .*vllm-gate)", lines, dockerfile(device).read_text("utf-8"), flags=re.MULTILINE)
    return files.context({dockerfile(device).name: text.encode()}) / dockerfile(device).name


def apply(request: Request, file: ImageFile | None) -> Request:
    if not file:
        return request
    record = current_record(read_wanted(file), request.device)
    if extras := sorted(set(request.extras) - set(file.listed("extras"))):
        raise stale(file, f"does not cover --extra {extras[0]}", request.device, "Add it to `extras`")
    network = host_network()
    located = {
        local: files.locate(file, local, network, request.offline) for local in record["local"].values()
    }
    wheels: dict[str, Path] = {name: located[each] for name, each in record["local"].items() if each.replaces}
    if wheels and request.wheelhouse:
        wheels |= {
            name: Path(pin.url) for name, pin in read_wheelhouse(request.wheelhouse, file.arch).items()
        }
    added = {f"packages/{local.file}": path for local, path in located.items() if not local.replaces}
    members: dict[str, Path | bytes] = {**added, **files.certificates(file)}
    variables = file.table("env")
    tags = request.tags or (file.listed("tag") if request.targets == ["vllm-openai"] else [])
    return replace(
        _with_options(request, file),
        image_file=file,
        release=request.release or file.release,
        tags=tags,
        platform=request.platform or file.keys.get("platform"),
        extras=file.listed("extras"),
        patches=file.files("patches") + request.patches,
        apt=file.listed("apt") + request.apt,
        labels=repository.labels(file) | file.table("labels") | request.labels,
        base=base_key.for_build(file),
        variables=variables,
        dockerfile=_dockerfile_with_variables(request.device, list(variables)) if variables else None,
        wheelhouse=files.context({path.name: path for path in wheels.values()})
        if wheels
        else request.wheelhouse,
        model=request.model or (model_table.read(file) if "vllm-openai" in request.targets else None),
        additions_folder=files.context(members) if members else None,
    )
