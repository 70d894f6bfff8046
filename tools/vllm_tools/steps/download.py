"""Downloads each group into /out/GROUP, beside what the plan has put there for the step that uses it.

/step/pins/GROUP.txt has the group's pins. slice.json says where a pin comes from, if not from PyPI.
"""

import shutil
import subprocess
import tarfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from vllm_tools.common import network
from vllm_tools.common.download import Downloader
from vllm_tools.common.wheel.archive import wheel_requirements
from vllm_tools.spec import debian
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Pin, read_receipts
from vllm_tools.steps import DEBIAN, FILES, OUT, PINS, STEP, read_slice
from vllm_tools.steps.install import CHOSEN

PARALLEL = 8


def _apt(action: str, folder: Path, names: list[str]) -> None:
    if subprocess.run([STEP / "apt.sh", action, folder, *names]).returncode:
        cause = f"apt could not download {', '.join(names)}"
        raise ToolError(cause, "see apt's message above, and check the names", code="step-failed")


def _debian(wanted: Mapping[str, str], folder: Path) -> None:
    """A fix is made to a source package, so `openssl>=X` also moves libssl, which is built from the same one."""
    installed, lacking = debian.installed(), debian.lacking(wanted)
    sources = {installed[name].source for name in lacking if name in installed}
    names = sorted({*lacking, *(name for name, package in installed.items() if package.source in sources)})
    if not names:
        return
    _apt("download", folder, names)
    (folder / CHOSEN).write_text("\n".join(names))
    # Files that are too old must fail this step: once cached, they would hide the mirror's later update.
    for name, version in debian.lacking(wanted, folder.glob("archives/*.deb")).items():
        raise ToolError(
            f"Debian offers {name} {version}, which is below {wanted[name]}"
            if version
            else f"{name} is a virtual package, and apt chose another one for it",
            "ask for a version that Debian 13 has, or update your mirror or offline folder"
            if version
            else "name the package that provides it",
            code="debian-unmet",
        )


def _providers(wheel: Path, pin: Pin) -> list[Pin]:
    """flashinfer-jit-cache holds no kernels: it names one package of the same version for each GPU generation."""
    names = (each.name for each in wheel_requirements(wheel))
    return [replace(pin, name=name) for name in names if name.startswith(f"{pin.name}-")]


def fetch(downloader: Downloader, pin: Pin, arch: str, group: Path) -> list[Pin]:
    """The pin of each file that it has put into the group."""
    path, found = downloader.get(pin, arch, group / FILES)
    print(f"Downloaded {path.name}", flush=True)
    more = _providers(path, pin) if (pin.name, pin.origin) == ("flashinfer-jit-cache", "index") else []
    return [found, *(each for provider in more for each in fetch(downloader, provider, arch, group))]


def record(group: Path, pins: list[Pin]) -> None:
    with (group / PINS).open("a") as file:
        file.writelines(f"{pin.line()}\n" for pin in pins)


def _unpack(group: Path) -> None:
    with tarfile.open(next((group / FILES).iterdir())) as archive:
        archive.extractall(group / "unpacked", filter="data")
    next((group / "unpacked").iterdir()).rename(group / "tree")
    (group / "unpacked").rmdir()
    shutil.rmtree(group / FILES)


def main() -> None:
    plan = read_slice()
    shutil.copytree(STEP / "out", OUT)
    downloader = network.configure(plan["index"])
    pool = ThreadPoolExecutor(PARALLEL)
    jobs = []
    for lock in sorted(STEP.glob("pins/**/*.txt")):
        name = lock.relative_to(STEP / "pins").as_posix().removesuffix(".txt")
        for pin in read_receipts(lock):
            pin = replace(pin, **plan["places"].get(name, {}).get(pin.name, {}))
            jobs.append((OUT / name, pool.submit(fetch, downloader, pin, plan["arch"], OUT / name)))
    try:
        for name, wanted in plan["debian"].items():
            _debian(wanted, OUT / name / DEBIAN)
        for name, package in plan["debian_source"].items():
            _apt("source", OUT / name / "source", [package])
        for group, job in jobs:
            record(group, job.result())
    finally:
        pool.shutdown(cancel_futures=True)
    for name in plan["unpack"]:
        _unpack(OUT / name)
