"""Tests that need a real GPU. They run where vLLM does; docs/cuda.md has the command."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from vllm_tools.common.gpu import driver
from vllm_tools.common.kernels import record


@pytest.fixture(scope="session", autouse=True)
def real_driver():
    found = driver.ask(os.environ)
    if not (found and found.gpus):
        pytest.exit("These tests need an NVIDIA GPU. Start the container with --gpus all.", returncode=1)
    return found


@pytest.fixture
def compiled():
    """Gives the file of an extension that the build compiled, and skips the test if it is the release's."""
    package = Path(find_spec("vllm").origin).parent

    def library(name):
        made = record.installed(package.parent)
        if not (made and name in made.extensions):
            pytest.skip(f"{name} is the release's")
        return package / f"{name}.abi3.so"

    return library
