"""The Debian packages and certificates that the user adds: `download` in a side stage, `install` in a late layer."""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from vllm_tools import errors
from vllm_tools.build import OUT, STEP, read_slice
from vllm_tools.spec import debian

DOWNLOADED = Path("/debian")
CHOSEN = "chosen.txt"
CERTIFICATES = Path("/usr/local/share/ca-certificates")


def _apt(action: str, folder: Path, names: list[str]) -> None:
    if names and subprocess.run([STEP / "apt.sh", action, folder, *names]).returncode:
        cause = f"apt could not {action} {', '.join(names)}"
        raise errors.ToolError(cause, "see apt's message above, and check the names", code="step-failed")


def _require(wanted: Mapping[str, str], archives: Iterable[Path] = ()) -> None:
    for name, version in debian.lacking(wanted, archives).items():
        raise errors.ToolError(
            f"Debian offers {name} {version}, which is below {wanted[name]}"
            if version
            else f"{name} is a virtual package, and apt chose another one for it",
            "ask for a version that Debian 13 has, or update your mirror or offline folder"
            if version
            else "name the package that provides it",
            code="debian-unmet",
        )


def download(wanted: Mapping[str, str]) -> None:
    """A fix is made to a source package, so `openssl>=X` also moves libssl, which is built from the same one."""
    installed, lacking = debian.installed(), debian.lacking(wanted)
    sources = {installed[name].source for name in lacking if name in installed}
    names = sorted({*lacking, *(name for name, package in installed.items() if package.source in sources)})
    (folder := OUT / "debian").mkdir(parents=True)
    (folder / CHOSEN).write_text("\n".join(names))
    _apt("download", folder, names)
    # Files that are too old must fail this step: once cached, they would hide the mirror's later update.
    if (folder / "archives").is_dir():
        _require(wanted, folder.glob("archives/*.deb"))


def install_downloaded() -> None:
    _apt("add", DOWNLOADED, (DOWNLOADED / CHOSEN).read_text().split())


def install(wanted: Mapping[str, str]) -> None:
    install_downloaded()
    _require(wanted)
    if (STEP / "certificates").is_dir():
        shutil.copytree(STEP / "certificates", CERTIFICATES, dirs_exist_ok=True)
        subprocess.run(["update-ca-certificates"], check=True)


if __name__ == "__main__":
    errors.run(lambda: {"download": download, "install": install}[sys.argv[1]](read_slice()["packages"]))
