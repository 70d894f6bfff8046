"""Installs the pins of one layer: no resolver, every file hashed, one uv run per host."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_tools import errors
from vllm_tools.build import LOCK_DIR, STEP, VENV, index, network, read_slice
from vllm_tools.build.bytecode import compile_files
from vllm_tools.build.record import SITE, Record
from vllm_tools.build.slim import slim


def uv_install(*arguments: str | Path) -> None:
    command = ["uv", "pip", "install", "--python", VENV / "bin/python", "--no-config", "--no-deps"]
    if subprocess.run([*map(str, command), "--no-build-isolation", *map(str, arguments)]).returncode:
        raise errors.ToolError(
            "uv could not install the locked files", "see uv's message above", code="step-failed"
        )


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


def _line(pin: dict[str, Any]) -> str:
    return " ".join(
        [f"{pin['name']}=={pin['version']}", *(f"--hash=sha256:{digest}" for digest in pin["hashes"])]
    )


def _source_options(pin: dict[str, Any], scratch: Path) -> tuple[str, ...]:
    """An extra index would shadow locked packages, so each host is the only index of its own run."""
    match pin["origin"]:
        case "wheelhouse":
            return "--no-index", "--find-links", str(STEP / "wheels")
        case "url":
            wheel = index.download(pin["url"], scratch, next(iter(pin["hashes"]), None))
            pin["hashes"] = [index.sha256(wheel)]
            return "--no-index", "--find-links", str(scratch)
        case _ if network.OFFLINE_WHEELS.is_dir():
            return ("--no-index",)  # UV_FIND_LINKS names the folder's wheels.
        case "index":
            return "--default-index", pin["url"]
    return ()


def main() -> None:
    plan = read_slice()
    if sys.argv[1:] not in ([], [plan["name"]]):
        cause = f"this step is to install {sys.argv[1]}, and mounts the plan for {plan['name']}"
        raise errors.ToolError(cause, "correct the Dockerfile", code="bad-dockerfile")
    # A test requirement gives way to what `--with` has added.
    added = {
        line.partition("==")[0] for path in LOCK_DIR.glob("added.txt") for line in path.read_text().split()
    }
    plan["pins"] = [pin for pin in plan["pins"] if pin["name"] not in added]
    if not plan["pins"]:
        return
    network.configure()
    with tempfile.TemporaryDirectory() as scratch, precompiled():
        runs = defaultdict(list)
        for pin in plan["pins"]:
            runs[_source_options(pin, Path(scratch))].append(_line(pin))
        for options, lines in runs.items():
            requirements = Path(scratch, "requirements.txt")
            requirements.write_text("\n".join(lines))
            uv_install("--require-hashes", "-r", requirements, *options)
        for dist_info in sorted(SITE.glob("*.dist-info")) if plan["slim"] else ():
            record = Record(dist_info)
            slim(record, plan["slim"].get(record.name, []))
    write_lock(plan["name"], [_line(pin) for pin in plan["pins"]])


if __name__ == "__main__":
    errors.run(main)
