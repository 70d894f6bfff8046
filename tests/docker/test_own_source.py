"""--patch and --source on the real images."""

import shutil
import uuid
import zipfile

import pytest

from support import builds
from support.command import fails, succeeds, vllm_images
from support.layers import layers
from support.sources import unpack_release
from support.tiny_source import tiny_release, write_files

pytestmark = pytest.mark.slow

NEW_MODULE = "--- /dev/null\n+++ b/vllm/greeting.py\n@@ -0,0 +1 @@\n+TEXT = 'hello'\n"


@pytest.fixture
def checkout(same_choices, tmp_path):
    folder = unpack_release(same_choices[3], tmp_path).rename(tmp_path / "my vllm")
    (folder / ".git").mkdir()
    (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
    return folder


@pytest.fixture(scope="module")
def tiny(engine, tmp_path_factory):
    with tiny_release(tmp_path_factory.mktemp("tiny release")) as release:
        yield release


@pytest.mark.cuda
@pytest.mark.parametrize("plain", [False, True], ids=["command", "docker build"])
def test_ignored_and_private_files_stay_out(tiny, engine, tmp_path, plain):
    files = dict.fromkeys(["vllm/new.py", "vllm/.env", "vllm/hf_token.txt", "vllm/generated.cpp"], "")
    folder = write_files(shutil.copytree(tiny.tree, tmp_path / "vllm"), files)
    options = [*tiny.options, "--target", "vllm-wheel", "--output", tmp_path / "dist"]
    if plain:
        command = builds.printed_command(*options, env=tiny.environment)
        succeeds(builds.run_docker(engine, [*command, f"--build-context=source={folder}"]))
    else:
        succeeds(vllm_images("build", *options, "--source", folder, env=tiny.environment))
    with zipfile.ZipFile(next((tmp_path / "dist").iterdir())) as wheel:
        assert files.keys() & set(wheel.namelist()) == {"vllm/new.py"}


@pytest.mark.cuda
def test_a_patch_to_rust_stops_the_build(tiny, tmp_path):
    (patch := tmp_path / "a.patch").write_text(
        NEW_MODULE + NEW_MODULE.replace("vllm/greeting.py", "rust/a.rs")
    )
    options = [*tiny.options, "--patch", patch, "--target", "vllm-wheel", "--output", tmp_path / "dist"]
    assert "code: not-compiled" in fails(vllm_images("build", *options, env=tiny.environment))


def append(path, text):
    path.write_text(path.read_text() + text)


def test_a_python_patch_from_windows_changes_only_the_last_layers(
    image, same_choices, engine, client, containers, tmp_path
):
    patch = tmp_path / "add greeting.patch"
    patch.write_bytes(NEW_MODULE.replace("\n", "\r\n").encode("utf-16"))
    patched = builds.build(containers, *same_choices, "--patch", patch)
    source = "import json, vllm.greeting; print(json.dumps(vllm.greeting.TEXT))"
    assert builds.run_json(containers, patched, source) == "hello"
    # A patch may change what a model's class supports, so the release's answers must not come along.
    assert containers.run(patched, ["find", "/opt/vllm-images", "-path", "*/modelinfos/*"]).output == ""
    stock = builds.layers(client, image)
    new = [layer for layer in layers(engine, patched) if layer.digest not in stock]
    assert "/out/python/" in new[0].step
    assert sum(layer.size for layer in new) <= 200e6
    (recorded,) = builds.facts(containers, patched)["patches"]
    assert recorded["name"].endswith(patch.name)
    assert client.images.get(patched).labels["vllm-images.patches"].endswith(f"=sha256:{recorded['sha256']}")


@pytest.mark.cpu
def test_a_cpp_change_recompiles_only_its_file(same_choices, checkout, containers):
    operator = 'TORCH_LIBRARY(edited, library) { library.def("answer", []() -> int64_t { return 42; }); }\n'
    # The comment is new each time, so that no earlier run's object file is in the cache.
    append(checkout / "csrc/cpu/torch_bindings.cpp", f"{operator}// {uuid.uuid4()}\n")
    (checkout / "vllm/collect_env.py").unlink()
    tag = builds.new_tag(containers)
    log = succeeds(vllm_images("build", *same_choices, "--source", checkout, "--tag", tag, "--verbose"))
    if "pypi" in same_choices:
        assert "Compiled 1 of " in log
    source = """
import importlib.util, json, torch, vllm._custom_ops
print(json.dumps([torch.ops.edited.answer(), importlib.util.find_spec("vllm.collect_env")]))
"""
    assert builds.run_json(containers, tag, source) == [42, None]


@pytest.mark.cuda
def test_a_change_to_a_small_cuda_extension_compiles_only_that(same_choices, checkout, tmp_path):
    append(checkout / "csrc/cumem_allocator.cpp", 'extern "C" int edited_by_the_test() { return 42; }\n')
    options = ["--source", checkout, "--gpu", "h100", "--target", "vllm-wheel", "--output", tmp_path / "dist"]
    assert "Compiled: cumem_allocator." in succeeds(vllm_images("build", *same_choices[:4], *options))
    (wheel,) = (tmp_path / "dist").iterdir()
    assert b"edited_by_the_test" in zipfile.Path(wheel, "vllm/cumem_allocator.abi3.so").read_bytes()
