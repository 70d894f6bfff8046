"""Which GPUs make vLLM ask NVIDIA's download host, on a miniature vLLM whose question goes nowhere."""

import subprocess
import sys
from pathlib import Path

import pytest

from vllm_tools.image.start import cubin_host

SCRIPT = """
import runpy, sys
runpy.run_path(sys.argv[1], run_name="sitecustomize")
import vllm.v1.attention.backends.flashinfer, vllm.utils.flashinfer
print(vllm.utils.flashinfer.supports_attention())
"""
UTILS = """
class current_platform:
    is_device_capability_family = lambda family: family == {family}
{name} = lambda: "asked"
supports_attention = lambda: {name}()
"""


@pytest.mark.parametrize(
    ("family", "name", "answer", "noted"),
    [
        (90, "has_nvidia_artifactory", "True", False),
        (100, "has_nvidia_artifactory", "asked", False),
        (90, "renamed", "asked", True),
    ],
)
def test_only_a_gpu_that_downloads_kernels_asks(tmp_path, family, name, answer, noted):
    utils = UTILS.format(family=family, name=name)
    for file, text in {"utils/flashinfer.py": utils, "v1/attention/backends/flashinfer.py": ""}.items():
        (path := tmp_path / "vllm" / file).parent.mkdir(parents=True)
        path.write_text(text)
    command = [sys.executable, "-BSc", SCRIPT, Path(cubin_host.__file__).with_name("sitecustomize.py")]
    environ = {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), "may wait for NVIDIA's download host" in done.stderr) == (answer, noted)
