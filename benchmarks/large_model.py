"""The peak memory of each process while a generated model is built into the CPU image.

PYTHONPATH=benchmarks:tests .venv/bin/python benchmarks/large_model.py [--gigabytes 10] [--folder]

The engine must be on this machine, with room for the model twice, or three times with --folder.
"""

import argparse
import json
import mmap
import os
import re
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from side_by_side.images import scratch_tag
from support import tiny_model
from support.command import command_line
from vllm_images.engine import connect

SHARDS = 5
WATCHED = {"vllm-images": b"vllm_images.cli", "the model's step": b"/step/model", "dockerd": b"dockerd"}


def generate(folder: Path, size: int) -> None:
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    header = json.dumps({"weight": {"data_offsets": [0, size // SHARDS]}}).encode()
    for number in range(1, SHARDS + 1):
        with open(folder / f"model-{number:05}-of-{SHARDS:05}.safetensors", "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header + os.urandom(1 << 20))
            file.truncate(8 + len(header) + size // SHARDS)


def mapped(path: Path) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def peaks(build: subprocess.Popen[bytes]) -> dict[str, int]:
    """Anonymous memory in kB. The page cache is the kernel's to drop."""
    found = dict.fromkeys(WATCHED, 0)
    while build.poll() is None:
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                command = (process / "cmdline").read_bytes()
                for name in (name for name, word in WATCHED.items() if word in command):
                    for size in re.findall(r"RssAnon:\s+(\d+)", (process / "status").read_text()):
                        found[name] = max(found[name], int(size))
        time.sleep(0.25)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--folder", action="store_true", help="instead of a Hub on loopback")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, scratch_tag(connect()) as tag:
        generate(Path(scratch), int(options.gigabytes * 1e9))
        with tiny_model.serve_hub(Path(scratch), read=mapped) as hub:
            model, began = scratch if options.folder else tiny_model.NAME, time.monotonic()
            command = command_line("build", "--sources=pypi", "--model", model, "--tag", tag)
            build = subprocess.Popen(command, env=os.environ | hub.environment)
            found = peaks(build)
    if build.returncode:
        raise SystemExit(build.returncode)
    sizes = ", ".join(f"{name} {size / 1000:.0f} MB" for name, size in found.items())
    print(f"{options.gigabytes:g} GB in {time.monotonic() - began:.0f} s. Peak memory: {sizes}")


if __name__ == "__main__":
    main()
