"""Does a part of the imports' work on a second core, while the first imports torch.

Importing transformers reads the source of every model, and in older versions the file list of every package.
Both results depend only on files, so another process can work them out.
"""

import functools
import importlib.metadata
import os
import pickle
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest.mock import patch

from vllm_tools.image.start.fast import note

_MODULE, _SCAN = "transformers.utils.import_utils", "create_import_structure_from_path"


def start() -> Callable[[], None]:
    """Returns the function that imports transformers with the results."""
    if len(os.sched_getaffinity(0)) < 2 or threading.active_count() > 1:
        return lambda: None
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return functools.partial(_import_with_results, pid, reader)
    try:
        os.close(reader)
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, sys.stderr.fileno())  # The server's own import says it all again.
        with open(writer, "wb") as pipe:
            pickle.dump(_work_out(), pipe)
    finally:
        os._exit(0)


def _work_out() -> tuple[object, str, object] | str:
    """The results, or what went wrong."""
    listed = functools.cache(importlib.metadata.packages_distributions)
    try:
        with patch.object(importlib.metadata, "packages_distributions", listed):
            scan = getattr(import_module(_MODULE), _SCAN)
        folder = os.path.join(sys.modules["transformers"].__path__[0], "models")
        return listed() if listed.cache_info().currsize else None, folder, scan(folder)
    except Exception as error:
        return repr(error)


def _import_with_results(pid: int, reader: int) -> None:
    with open(reader, "rb") as pipe:
        sent = pipe.read()
    results = "the second process died" if os.waitpid(pid, 0)[1] or not sent else pickle.loads(sent)
    if isinstance(results, str):
        return note(f"transformers is imported without the help of a second core ({results}).")
    distributions, folder, structure = results
    list_packages = importlib.metadata.packages_distributions
    unused = {"models", *(["packages"] if distributions is not None else [])}

    def known_distributions() -> Any:
        unused.discard("packages")
        return list_packages() if distributions is None else distributions

    class Watcher:
        """Finds no module. It is asked at each import, and so sees when the function has been defined."""

        scan: Any = None

        def find_spec(self, *_: Any) -> None:
            if not self.scan and (scan := getattr(sys.modules.get(_MODULE), _SCAN, None)):
                self.scan = scan
                setattr(sys.modules[_MODULE], _SCAN, self.known_or_scanned)

        def known_or_scanned(self, path: str) -> Any:
            if str(path) not in (folder, f"{folder}/__init__.py"):
                return self.scan(path)
            unused.discard("models")
            return structure

    sys.meta_path.insert(0, watcher := Watcher())
    with patch.object(importlib.metadata, "packages_distributions", known_distributions):
        import_module("transformers.models")
    sys.meta_path.remove(watcher)
    if watcher.scan:
        setattr(sys.modules[_MODULE], _SCAN, watcher.scan)
    if unused:
        note(f"transformers did not take the list of {' and '.join(sorted(unused))} that a second core made.")
