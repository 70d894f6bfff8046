"""Which folder the disk check looks at, what it expects, and the size that a build reports."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.scripted_docker import scripted_docker
from vllm_images.build import disk
from vllm_images.build.request import Request
from vllm_images.engine import image_size
from vllm_tools.spec.errors import ToolError

CLASSIC = {"DockerRootDir": "/var/lib/docker"}
STORE = CLASSIC | {"DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}
SYSTEM = STORE | {"Containerd": {"Address": "/run/containerd/containerd.sock"}}
MANAGED = STORE | {"Containerd": {"Address": "/var/run/docker/containerd/containerd.sock"}}


@pytest.fixture(autouse=True)
def free(monkeypatch, tmp_path):
    """The free GB of each folder, or the error that asking for it gives."""
    folders = {}

    def usage(folder):
        if isinstance(found := folders.get(str(folder), FileNotFoundError()), OSError):
            raise found
        return SimpleNamespace(free=found * disk.GB)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    monkeypatch.setattr(disk, "CONTAINERD_CONFIG", tmp_path / "config.toml")
    return folders


def check(info, **request):
    disk.check_disk(SimpleNamespace(info=info), Request(**request))


@pytest.mark.parametrize(
    ("info", "folder", "setting"),
    [
        (CLASSIC, "/var/lib/docker", "data-root"),
        (MANAGED, "/var/lib/docker", "data-root"),
        (SYSTEM, "/var/lib/containerd", "config.toml"),
        (STORE | {"Labels": [disk.LABEL]}, "/var/lib/docker", "VLLM_IMAGES_STATE"),
    ],
)
def test_the_folder_that_holds_the_images_is_checked(free, info, folder, setting):
    free |= {"/var/lib/docker": 100, "/var/lib/containerd": 100}
    check(info)
    free[folder] = 1
    with pytest.raises(ToolError, match=f"free in {folder}") as caught:
        check(info)
    assert setting in caught.value.fix


def test_a_moved_containerd_is_found_behind_a_folder_that_the_user_may_not_enter(free):
    disk.CONTAINERD_CONFIG.write_text('version = 3\nroot = "/data/private/containerd"\n')
    free |= {"/data/private/containerd": PermissionError(), "/data/private": 1, "/var/lib/docker": 100}
    with pytest.raises(ToolError, match="free in /data/private/containerd"):
        check(SYSTEM)


def test_an_engine_that_does_not_name_its_containerd_uses_the_running_one(free, monkeypatch, tmp_path):
    free |= {"/var/lib/docker": 100, "/var/lib/containerd": 1}
    monkeypatch.setattr(disk, "CONTAINERD_SOCKET", Path(tmp_path, "run/containerd.sock"))
    check(STORE)
    disk.CONTAINERD_SOCKET.parent.mkdir()
    with pytest.raises(ToolError, match="/var/lib/containerd"):
        check(STORE)


def test_this_disk_says_nothing_about_a_virtual_machines(free, capsys):
    free["/var/lib/docker"] = 1
    check(CLASSIC | {"KernelVersion": "another"})
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("info", "asked", "warning"),
    [
        (CLASSIC, {}, ""),
        (MANAGED, {}, "about 21 GB"),
        (CLASSIC, {"targets": ["vllm-dev"]}, "about 17 GB"),
        (CLASSIC, {"device": "cuda"}, "about 19 GB"),
        (MANAGED, {"device": "cuda"}, "about 32 GB"),
    ],
)
def test_the_estimate_follows_the_device_the_target_and_the_store(free, capsys, info, asked, warning):
    free["/var/lib/docker"] = 15
    check(info, **asked)
    said = capsys.readouterr().err
    assert warning in said if warning else not said


@pytest.mark.parametrize(("info", "size"), [(CLASSIC, 2), (SYSTEM, 7)])
def test_the_size_is_the_unpacked_one(tmp_path, info, size):
    engine = scripted_docker(tmp_path, {"info": info, "image inspect": [{"Size": 2}], "history": "3\n0\n4"})
    assert image_size(engine, "a") == size
