"""Installs one downloaded group as a layer: `install NAME`. It has no message of its own, so none rebuilds a layer."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_tools.common import LOCK_DIR, UV, VENV
from vllm_tools.common.bytecode import compile_files
from vllm_tools.common.record import SITE, Record
from vllm_tools.common.slim import slim
from vllm_tools.steps import DEBIAN, FILES, PINS, STEP, read_slice

CERTIFICATES = Path("/usr/local/share/ca-certificates")
# The Debian packages to ask apt for, beside the files that it has downloaded for them.
CHOSEN = "chosen.txt"


def _run(*command: str | Path, **variables: str) -> None:
    if status := subprocess.run(command, env=os.environ | variables).returncode:
        sys.exit(status)


def uv_install(*arguments: str | Path) -> None:
    options = ["--no-config", "--no-cache", "--no-index", "--no-deps", "--no-build-isolation"]
    # uv leaves lock files in its temporary folder, and none of them belongs in a layer.
    with tempfile.TemporaryDirectory() as scratch:
        command: list[str | Path] = [UV, "pip", "install", "--python", VENV / "bin/python"]
        _run(*command, *options, *arguments, TMPDIR=scratch, UV_NO_INSTALLER_METADATA="1")


@contextmanager
def precompiled() -> Iterator[None]:
    """Precompile what is installed inside the block."""
    before = set(SITE.glob("*.dist-info"))
    yield
    new = set(SITE.glob("*.dist-info")) - before
    compile_files(path for dist_info in new for path in Record(dist_info).paths())


def write_lock(name: str, lines: list[str]) -> None:
    LOCK_DIR.mkdir(parents=True, exist_ok=True)
    (LOCK_DIR / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))


def install_debian(group: Path) -> None:
    if (folder := group / DEBIAN).is_dir():
        _run(group / "apt.sh", "add", folder, *(folder / CHOSEN).read_text().split())


def mend_arm_tag(dist_info: Path) -> None:
    """NVIDIA calls aarch64 "sbsa" inside some wheels. uv would replace such a package whenever another needs it."""
    if b"_sbsa" in (text := (dist_info / "WHEEL").read_bytes()):
        (dist_info / "WHEEL").write_bytes(text.replace(b"_sbsa", b"_aarch64"))
        record = Record(dist_info)
        record.update(f"{dist_info.name}/WHEEL")
        record.save()


def install_files(name: str, rules: dict[str, list[tuple[str, str]]]) -> None:
    """The download step has checked each file's hash."""
    if not (files := sorted((STEP / FILES).glob("*"))):
        return
    with precompiled():
        uv_install(*files)
        for path in SITE.glob("nvidia_*.dist-info"):
            mend_arm_tag(path)
        for dist_info in sorted(SITE.glob("*.dist-info")) if rules else ():
            record = Record(dist_info)
            slim(record, rules.get(record.name, []))
    write_lock(name, sorted(line for path in STEP.glob(f"*{PINS}") for line in path.read_text().splitlines()))


def main() -> None:
    install_debian(STEP)
    install_files(sys.argv[1], read_slice()["slim"])
    if (STEP / "certificates").is_dir():
        shutil.copytree(STEP / "certificates", CERTIFICATES, dirs_exist_ok=True)
        _run("update-ca-certificates")
