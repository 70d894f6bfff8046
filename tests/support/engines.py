"""Engines for tests that must not disturb the one in use."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from vllm_images import debian, engine, paths
from vllm_images.private_engine import OTHER_BRIDGE, PrivateEngine


def _remove(folder):
    """Delete in parallel. On a disk that discards each file's blocks, a serial delete takes minutes."""
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(os.unlink, files))
    shutil.rmtree(folder)


@contextmanager
def throwaway_folder(prefix="throwaway-"):
    """A folder for an engine's data. It is in the state folder, since overlay2 may not work on /tmp."""
    if not debian.usable() or OTHER_BRIDGE.exists():
        pytest.skip("a private engine needs root on a Debian host with no other engine")
    paths.state_dir().mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=paths.state_dir()))
    try:
        yield folder
    finally:
        PrivateEngine(folder).stop()
        _remove(folder)


@contextmanager
def throwaway_engine(containerd_store=False):
    """An empty `Engine`, deleted afterwards. `base.local_base(network, engine=...)` gives it a base."""
    with throwaway_folder() as folder:
        private = PrivateEngine(folder, containerd_store=containerd_store)
        private.start()
        yield engine.attach(private)
