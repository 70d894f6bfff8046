"""`fetch` and the folder that it writes, with a loopback index and no engine."""

import json
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from support.builds import printed_command
from support.command import fails, vllm_images
from support.index import serve_index
from support.wheels import make_wheel
from vllm_images import cli, fetch, offline, state
from vllm_images.build.request import Request
from vllm_images.network import Network
from vllm_tools.common.download import Downloader
from vllm_tools.spec.requirements import Pin
from vllm_tools.spec.wheels import sha256

CUDA = ("--device", "cuda")


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """Fetched for CUDA with the real locks. No wheel is downloaded, and the system is a stand-in."""

    def fetch_system(recipe, engine, folder):
        (folder / offline.BASE).write_text("base")
        (folder / "debian").mkdir(exist_ok=True)
        return "vllm-images-base:0"

    monkeypatch.setattr(fetch, "connect", lambda: SimpleNamespace(info={"Architecture": "x86_64"}))
    monkeypatch.setattr(fetch, "host_network", Network)
    monkeypatch.setattr(fetch, "_fetch_wheels", lambda _, wheels: wheels.mkdir(exist_ok=True))
    monkeypatch.setattr(fetch, "_fetch_system", fetch_system)
    fetch.fetch(Request("cuda"), tmp_path / "bundle")
    return tmp_path / "bundle"


def edit_manifest(folder, **changes):
    """None removes an entry."""
    manifest = json.loads((folder / offline.MANIFEST).read_text()) | changes
    kept = {key: value for key, value in manifest.items() if value is not None}
    (folder / offline.MANIFEST).write_text(json.dumps(kept))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "not fetched for device cpu"),
        ([*CUDA, "--target", "vllm-test"], "not fetched for target vllm-test"),
        ([*CUDA, "--platform", "linux/arm64"], "not fetched for platform linux/arm64"),
    ],
)
def test_a_folder_made_for_something_else_is_refused(folder, options, message):
    assert message in fails(vllm_images("build", "--print", "--offline", folder, *options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"format": "1"}, "missing or damaged"),
        ({"device": None}, "missing or damaged"),
        ({"files": []}, "missing or damaged"),
    ],
)
def test_a_manifest_that_cannot_be_used_is_named(folder, changes, message):
    edit_manifest(folder, **changes)
    assert message in fails(vllm_images("build", "--print", "--offline", folder, *CUDA))


def test_a_printed_offline_build_has_the_folders_time_and_no_refresh_stamp(folder):
    state.refresh_stamp(renew=True)
    edit_manifest(folder, created=7)
    command = printed_command(*CUDA, "--offline", folder)
    assert "REFRESH" not in " ".join(command)
    assert "--build-arg=SOURCE_DATE_EPOCH=7" in command
    assert "--build-arg=BASE_IMAGE=vllm-images-base:0" in command


def test_fetch_repairs_the_manifest_of_a_copy(folder):
    (folder / fetch.MARKER).unlink()
    (folder / offline.MANIFEST).write_text('{"format": 1, "dev')
    fetch.fetch(Request("cuda"), folder)
    assert offline.Folder(folder).manifest["device"] == "cuda"


def test_fetch_keeps_the_system_until_it_is_damaged(folder):
    edit_manifest(folder, created=1)
    fetch.fetch(Request("cuda"), folder)
    assert offline.Folder(folder).manifest["created"] == 1
    (folder / offline.BASE).write_text("cut")
    fetch.fetch(Request("cuda"), folder)
    assert (folder / offline.BASE).read_text() == "base"


@pytest.mark.parametrize("change", [{"debian_packages": ["g++"]}, {"base_image": "another:13"}])
def test_fetch_replaces_a_system_that_is_no_longer_the_one_asked_for(folder, change):
    edit_manifest(folder, created=1, **change)
    fetch.fetch(Request("cuda"), folder)
    assert offline.Folder(folder).manifest["created"] > 1


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_fetch_leaves_a_folder_of_other_files_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert "holds other files" in fails(vllm_images("fetch", tmp_path))


def test_an_sdist_is_found_however_its_version_is_spelled(tmp_path):
    sdist = tmp_path / "index/words-2024.01.05.tar.gz"
    sdist.parent.mkdir()
    sdist.write_text("source")
    with serve_index(sdist.parent) as url:
        Downloader(str(url)).get(Pin("words", "2024.1.5", (sha256(sdist),)), "x86_64", tmp_path)
    assert (tmp_path / sdist.name).read_text() == "source"


def test_fetch_takes_a_wheelhouse_with_triton_kernels(folder, tmp_path):
    wheelhouse = make_wheel(tmp_path / "own", "triton_kernels", "1").parent
    options = [*CUDA, "--wheelhouse", str(wheelhouse), "--override-triton-kernels"]
    done = CliRunner().invoke(cli.app, ["fetch", str(folder), *options])
    assert done.exit_code == 0, done.output
