"""vllm-dev: an editable vLLM whose compiled parts keep working, whichever checkout is at /workspace/vllm."""

import json

import pytest
from packaging.version import Version

from support import builds
from support.layers import digests_through
from support.sources import unpack_release
from vllm_images.paths import CONTEXT
from vllm_tools.common.wheel.tree import apply_patch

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


def check_edit(result, containers, dev_image, tree="/workspace/vllm"):
    assert result.code == 0, result.output
    # The official CPU wheel has +cpu in its metadata, but not in vllm.__version__.
    version = Version(builds.installed(containers, dev_image)["vllm"]).public
    assert json.loads(result.stdout.splitlines()[-1]) == [f"{tree}/{EDITED}", 1, version, True]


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


def test_a_volume_on_the_workspace_hides_neither_source_nor_tests(
    dev_image, test_image, containers, tmp_path
):
    volumes = [f"{tmp_path}:/workspace"]
    script = f"""cd /usr/src/vllm; echo 'EDITED = 1' >> {EDITED}; git status --short; cd /; python -c "$0" """
    result = containers.run(dev_image, ["sh", "-ec", script, USE_THE_CHECKOUT], volumes=volumes)
    check_edit(result, containers, dev_image, "/usr/src/vllm")
    assert [line for line in result.stdout.splitlines() if line[:2] in (" M", " D", "??")] == [f" M {EDITED}"]
    assert "conftest.py" in containers.run(test_image, ["ls", "/usr/src/vllm/tests"], volumes=volumes).stdout


@pytest.mark.parametrize(
    ("package", "mounted_on", "said"),
    [("vllm/vllm", "/workspace", "mine"), ("misplaced", "/workspace/vllm", "has no attribute 'WHOSE'")],
)
def test_the_images_tree_never_stands_in_for_a_checkout(
    package, mounted_on, said, dev_image, containers, tmp_path
):
    (tmp_path / package).mkdir(parents=True)
    (tmp_path / package / "__init__.py").write_text("WHOSE = 'mine'")
    source = "import vllm; print(vllm.__path__); print(vllm.WHOSE)"
    result = containers.python(dev_image, source, volumes=[f"{tmp_path}:{mounted_on}"], working_dir="/")
    assert said in result.output
    assert "/usr/src" not in result.output


def test_it_shares_the_test_layers(dev_image, test_image, engine, client):
    shared = digests_through(engine, test_image, "test")
    assert builds.layers(client, dev_image)[: len(shared)] == shared


def test_the_dev_container_file_names_this_image(dev_image, client):
    settings = json.loads((CONTEXT / "examples/devcontainer.json").read_text())
    assert settings["image"].partition(":")[0] == client.images.get(dev_image).labels["vllm-images.target"]
    assert settings["workspaceFolder"] == client.images.get(dev_image).attrs["Config"]["WorkingDir"]


def test_the_tree_is_a_repository_of_the_release_for_any_user(dev_image, containers):
    result = containers.run(dev_image, ["sh", "-ec", "git log --format=%s; git status --short"], user="1234")
    assert result.output == f"vLLM {builds.facts(containers, dev_image)['release']}\n"


def test_git_diff_gives_a_patch_of_the_release(dev_image, containers, tmp_path):
    script = f"echo 'EDITED = 1' | tee -a {EDITED} > vllm/new.py; git add -N .; git diff"
    (tmp_path / "mine.patch").write_text(containers.run(dev_image, ["sh", "-ec", script]).stdout)
    checkout = unpack_release(builds.facts(containers, dev_image)["release"], tmp_path)
    apply_patch(tmp_path / "mine.patch", checkout)
    assert all((checkout / name).read_text().endswith("EDITED = 1\n") for name in (EDITED, "vllm/new.py"))


def test_check_compiles_one_file_and_shows_its_error(dev_image, device, containers):
    options = {"cpu": "", "cuda": "--gpu h100"}[device]
    check = f"vllm-rebuild {options} --check csrc/spinloop.cpp"
    script = f"{check}; echo 'int broken = absent;' >> csrc/spinloop.cpp; {check}"
    result = containers.run(dev_image, ["sh", "-ec", script], timeout=600)
    assert result.code == 1
    assert "Compiled 1 of 1 files" in result.stdout, result.output[-3000:]
    assert "csrc/spinloop.cpp compiles." in result.stdout
    assert "was not declared" in result.stdout


def test_only_the_dev_image_rebuilds(image, containers):
    result = containers.run(image, [], entrypoint=["vllm-rebuild"])
    assert result.code == 1
    assert "--target vllm-dev" in result.stderr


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
