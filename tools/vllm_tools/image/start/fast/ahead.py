"""Does a fifth of the import time on a second core, while the first imports torch.

Importing transformers reads the file list of every package, and the source of every model. Both results depend
only on files, so another process can work them out.
"""

import importlib.metadata
import os
import pickle
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

_MODULE, _SCAN = "transformers.utils.import_utils", "create_import_structure_from_path"


def start() -> Callable[[], None]:
    """Returns the function that imports transformers with the results."""
    if len(os.sched_getaffinity(0)) < 2 or threading.active_count() > 1:
        return lambda: None
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        return partial(_import_with_results, pid, reader)
    try:
        os.close(reader)
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno()
        )  # The server's own import says it all again.
        module = import_module(_MODULE)
        folder = os.path.join(sys.modules["transformers"].__path__[0], "models")
        with open(writer, "wb") as pipe:
            pickle.dump((module.PACKAGE_DISTRIBUTION_MAPPING, folder, getattr(module, _SCAN)(folder)), pipe)
    finally:
        os._exit(0)


def _import_with_results(pid: int, reader: int) -> None:
    with open(reader, "rb") as pipe:
        results = pipe.read()
    if os.waitpid(pid, 0)[1] or not results:
        return  # Another version of transformers, perhaps. It is then imported as usual.
    distributions, folder, structure = pickle.loads(results)

    class Watcher:
        """Finds no module. It is asked at each import, and so sees when the function has been defined."""

        scan: Any = None

        def find_spec(self, *_: Any) -> None:
            if not self.scan and (scan := getattr(sys.modules.get(_MODULE), _SCAN, None)):
                self.scan = scan
                setattr(sys.modules[_MODULE], _SCAN, self.known_or_scanned)

        def known_or_scanned(self, path: str) -> Any:
            return structure if str(path) in (folder, f"{folder}/__init__.py") else self.scan(path)

    sys.meta_path.insert(0, watcher := Watcher())
    with patch.object(importlib.metadata, "packages_distributions", lambda: distributions):
        import_module("transformers.models")
    sys.meta_path.remove(watcher)
    if watcher.scan:
        setattr(sys.modules[_MODULE], _SCAN, watcher.scan)
