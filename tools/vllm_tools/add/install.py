"""Installs what is new in a request, and adds it to the image's lock."""

import tempfile
from pathlib import Path

from vllm_tools.add import refusals
from vllm_tools.add.image import Image
from vllm_tools.add.request import Request
from vllm_tools.add.resolver import Package, Resolver, Unresolved, explanation
from vllm_tools.build.bytecode import compile_files
from vllm_tools.errors import ToolError
from vllm_tools.facts import Pin


def add(request: Request, image: Image) -> list[Pin]:
    trusted = request.hashes()
    with tempfile.TemporaryDirectory(prefix="vllm-add-") as scratch:
        resolver = Resolver(request, image, Path(scratch))
        try:
            resolution = resolver.resolve()
        except Unresolved as unresolved:
            raise refusals.diagnose(str(unresolved), resolver) from None
        refusals.check(resolution, resolver)
        new = {name: package for name, package in resolution.packages.items() if name not in image.present}
        if not new:
            return []
        for name in new.keys() & trusted.keys():
            new[name].hashes = sorted(trusted[name])
        _install(resolver, resolution.options, list(new.values()))

    installed = image.read_installed()
    compile_files(image.site / file for name in new for file in installed[name].files or [])
    pins = [Pin(name, installed[name].version, tuple(package.hashes)) for name, package in new.items()]
    image.lock_folder.mkdir(parents=True, exist_ok=True)
    with (image.lock_folder / "added.txt").open("a") as lock:
        lock.writelines(f"{pin.line()}\n" for pin in pins)
    return pins


def _install(resolver: Resolver, options: list[str], packages: list[Package]) -> None:
    lines = [
        " ".join([package.requirement, *(f"--hash={digest}" for digest in package.hashes)])
        for package in packages
    ]
    requirements = resolver.scratch / "new.txt"
    requirements.write_text("\n".join([*options, *lines]), encoding="utf-8")
    result = resolver.uv(
        "install", "--no-deps", "--require-hashes", "--link-mode=copy", "-r", str(requirements)
    )
    if result.returncode:
        raise ToolError(
            f"uv could not install the new packages\n{explanation(result)}",
            "for a hash mismatch, check your file and the index; for a failed build, add a prebuilt wheel",
        )
