"""vllm-dev: an editable vLLM whose compiled parts keep working, whichever checkout is at /workspace/vllm."""

import json

import pytest
from packaging.version import Version

from support import builds
from support.layers import digests_through
from support.sources import unpack_release
from vllm_images.paths import CONTEXT

USE_THE_CHECKOUT = """
import importlib.metadata, importlib.util, json, torch, vllm
from vllm.utils import math_utils
if "cpu" in importlib.metadata.version("vllm"):
    from vllm import _custom_ops
    out = torch.empty(2, 16)
    _custom_ops.rms_norm(out, torch.full((2, 16), 3.0), torch.ones(16), 0.0)
    works = bool(out.allclose(torch.ones(2, 16)))
else:
    built = ("_C_stable_libtorch", "third_party.triton_kernels")
    works = all(importlib.util.find_spec(f"vllm.{name}") for name in built)
print(json.dumps([math_utils.__file__, math_utils.EDITED, vllm.__version__.partition("+")[0], works]))
"""
EDITED = "vllm/utils/math_utils.py"


def check_edit(result, containers, dev_image):
    assert result.code == 0, result.output
    # The official CPU wheel has +cpu in its metadata, but not in vllm.__version__.
    version = Version(builds.installed(containers, dev_image)["vllm"]).public
    assert json.loads(result.stdout.splitlines()[-1]) == [f"/workspace/vllm/{EDITED}", 1, version, True]


def test_the_tools_run(dev_image, containers):
    script = "for tool in g++ cmake ninja ccache git clangd pre-commit pytest; do $tool --version; done"
    result = containers.run(dev_image, ["sh", "-ec", script])
    assert result.code == 0, result.output


def test_an_edit_in_the_image_takes_effect(dev_image, containers):
    source = f"open({EDITED!r}, 'a').write('EDITED = 1')\n{USE_THE_CHECKOUT}"
    check_edit(containers.python(dev_image, source), containers, dev_image)


def test_a_checkout_mounted_from_the_host_gets_the_images_kernels(dev_image, containers, tmp_path):
    checkout = unpack_release(builds.facts(containers, dev_image)["release"], tmp_path)
    (checkout / "vllm/_version.py").unlink()
    with (checkout / EDITED).open("a") as file:
        file.write("EDITED = 1\n")
    volumes = {str(checkout): {"bind": "/workspace/vllm", "mode": "ro"}}
    result = containers.python(
        dev_image, USE_THE_CHECKOUT, volumes=volumes, user="1234:1234", tmpfs={"/cache": "mode=1777,exec"}
    )
    check_edit(result, containers, dev_image)


def test_it_shares_the_test_layers(dev_image, test_image, engine, client):
    shared = digests_through(engine, test_image, "test")
    assert builds.layers(client, dev_image)[: len(shared)] == shared


def test_the_dev_container_file_names_this_image(dev_image, client):
    settings = json.loads((CONTEXT / "examples/devcontainer.json").read_text())
    assert settings["image"].partition(":")[0] == client.images.get(dev_image).labels["vllm-images.target"]
    assert settings["workspaceFolder"] == client.images.get(dev_image).attrs["Config"]["WorkingDir"]


@pytest.mark.cuda
def test_rebuilding_cuda_kernels_is_refused(dev_image, containers):
    result = containers.run(dev_image, ["vllm-rebuild"])
    assert result.code == 1
    assert "wheelhouse" in result.stderr


@pytest.mark.cpu
@pytest.mark.slow
def test_vllm_rebuild_compiles_a_change_to_the_cpp(dev_image, containers):
    source = """
import subprocess
with open("csrc/cpu/torch_bindings.cpp", "a") as file:
    file.write('TORCH_LIBRARY(edited, library) { library.def("answer", []() -> int64_t { return 42; }); }')
subprocess.run(["vllm-rebuild"], check=True)
import torch, vllm._custom_ops
print(torch.ops.edited.answer())
"""
    result = containers.python(dev_image, source, timeout=1800)
    assert result.code == 0, result.output[-4000:]
    assert result.stdout.splitlines()[-1] == "42"
