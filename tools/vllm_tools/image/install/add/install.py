"""Installs what a request adds or changes, and records it in the image's lock."""

import tempfile
from pathlib import Path

from vllm_tools.common.bytecode import compile_files
from vllm_tools.image.install.add import record, refusals, upgrade
from vllm_tools.image.install.add.image import Image, skipped_requirements
from vllm_tools.image.install.add.request import Request, pylock_as_requirements, read_pylock
from vllm_tools.image.install.add.resolver import Package, Resolver, Unresolved, explanation
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import refuse_unusable
from vllm_tools.spec.requirements import Pin


def add(request: Request, image: Image) -> list[Pin]:
    with tempfile.TemporaryDirectory(prefix="vllm-add-") as scratch:
        request = _without_pylocks(request, image, Path(scratch))
        trusted = request.hashes()
        resolver = Resolver(request, image, Path(scratch))
        if request.upgrade or request.override:
            upgrade.choose_versions(resolver)
        try:
            resolution = resolver.resolve()
        except Unresolved as unresolved:
            raise refusals.diagnose(str(unresolved), resolver) from None
        refusals.check(resolution, resolver)
        new = {name: package for name, package in resolution.packages.items() if name not in image.present}
        refuse_unusable({name: package.version for name, package in new.items()}, request.pinned())
        for name in new.keys() & trusted.keys():
            new[name].hashes = sorted(trusted[name])
        if new:
            _install(resolver, resolution.options, list(new.values()))

    installed = image.read_installed()
    compile_files(image.site / file for name in new for file in installed[name].files or [])
    pins = [
        Pin(name, installed[name].version, tuple(each.removeprefix("sha256:") for each in package.hashes))
        for name, package in new.items()
    ]
    record.write(image, pins, override=request.override)
    for pin in pins:
        for name in skipped_requirements(installed[pin.name], image.protection):
            image.protection.note_skipped(name, pin.name)
    return pins


def _without_pylocks(request: Request, image: Image, scratch: Path) -> Request:
    files = []
    for number, file in enumerate(request.files):
        if (locked := read_pylock(file)) is not None:
            file = pylock_as_requirements(locked, image.present, scratch / f"pylock-{number}.txt")
        files.append(file)
    return request._replace(files=files)


def _install(resolver: Resolver, options: list[str], packages: list[Package]) -> None:
    lines = [
        " ".join([package.requirement, *(f"--hash={digest}" for digest in package.hashes)])
        for package in packages
    ]
    requirements = resolver.write("new.txt", [*options, *lines])
    result = resolver.uv(
        "install", "--no-deps", "--require-hashes", "--link-mode=copy", "-r", str(requirements)
    )
    if result.returncode:
        raise ToolError(
            f"uv could not install the new packages\n{explanation(result)}",
            "for a hash mismatch, check your file and the index; for a failed build, add a prebuilt wheel",
        )
