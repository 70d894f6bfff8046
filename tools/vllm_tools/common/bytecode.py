"""Precompiles Python files to the same bytes on every build."""

import os
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# What marshal writes depends on what the process did before, so each fixed batch gets a new process.
BATCH = 250


def _compile_batch(paths: list[str]) -> None:
    # Checked by hash: layers may lose their timestamps, and a file mounted over a module must still win.
    options = ["-f", "-qq", "--invalidation-mode=checked-hash"]
    done = subprocess.run([sys.executable, "-BIS", "-Wignore", "-m", "compileall", *options, *paths])
    # 1 means that some file did not compile: wheels carry templates and Python 2 samples that are never imported.
    if done.returncode != 1:
        done.check_returncode()


def compile_files(paths: Iterable[Path]) -> None:
    sources = sorted({str(path) for path in paths if path.suffix == ".py" and path.is_file()})
    batches = [sources[start : start + BATCH] for start in range(0, len(sources), BATCH)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(_compile_batch, batches))
