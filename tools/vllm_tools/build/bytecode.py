"""Precompiles Python files to the same bytes on every build."""

import multiprocessing
import os
import py_compile
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# What marshal writes depends on what the process did before, so each fixed batch gets a new process.
BATCH = 150


def _compile_batch(paths: list[str]) -> None:
    warnings.simplefilter("ignore")
    for path in paths:
        # Wheels carry templates and Python 2 samples that are never imported and do not compile.
        with suppress(py_compile.PyCompileError):
            # Checked by hash: layers may lose their timestamps, and a file mounted over a module must still win.
            py_compile.compile(path, doraise=True, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)


def compile_files(paths: Iterable[Path]) -> None:
    sources = sorted({str(path) for path in paths if path.suffix == ".py" and path.is_file()})
    batches = [sources[start : start + BATCH] for start in range(0, len(sources), BATCH)]
    if not batches:
        return
    workers = min(len(batches), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(workers, maxtasksperchild=1) as pool:
        pool.map(_compile_batch, batches, chunksize=1)
