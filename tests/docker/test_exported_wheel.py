"""The wheel that `--target vllm-wheel` exports resolves from an index, which a URL dependency would prevent."""

import base64
import csv
import hashlib
import subprocess
import zipfile

import pytest
from uv import find_uv_bin

from support.command import succeeds, vllm_images
from support.index import serve_index
from support.wheels import make_wheel
from vllm_images.network import host_network

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def wheel(same_choices, tmp_path_factory):
    if "pypi" not in same_choices:
        pytest.skip("this image holds the official wheel, and compiling another takes minutes")
    folder = tmp_path_factory.mktemp("exported wheel")
    succeeds(vllm_images("build", "--target", "vllm-wheel", *same_choices, "--output", folder))
    (path,) = folder.iterdir()
    return path


def member(archive, ending):
    return next(name for name in archive.namelist() if name.endswith(f".dist-info/{ending}"))


def uv_resolve(wheel, index):
    """vLLM from the loopback index, and all that it requires from PyPI."""
    options = [
        "--no-config",
        "--python-version=3.13",
        "--python-platform=x86_64-manylinux_2_39",
        "--no-header",
    ]
    hosts = ["--index", index, "--default-index", host_network().index_url]
    wanted = f"vllm=={wheel.name.split('-')[1]}"
    command = [find_uv_bin(), "pip", "compile", "-", *options, *hosts]
    return subprocess.run(command, input=wanted, capture_output=True, text=True)


def test_its_record_is_true(wheel):
    with zipfile.ZipFile(wheel) as archive:
        record = member(archive, "RECORD")
        rows = {name: rest for name, *rest in csv.reader(archive.read(record).decode().splitlines())}
        assert sorted(rows) == sorted(archive.namelist())
        for name in rows.keys() - {record}:
            content = archive.read(name)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            assert rows[name] == [f"sha256={digest}", str(len(content))]


def test_uv_resolves_it(wheel):
    with serve_index(wheel.parent) as index:
        done = uv_resolve(wheel, index)
    assert done.returncode == 0, done.stderr
    assert f"vllm=={wheel.name.split('-')[1]}\n" in done.stdout
    assert "triton==" in done.stdout


def test_pip_resolves_it(wheel, containers, image, tmp_path):
    """pip downloads whole wheels to read their metadata, so it resolves against the image's own environment."""
    make_wheel(tmp_path, "triton", "3.8.1+cpu")  # a stand-in, for the one requirement that the image may lack
    (tmp_path / wheel.name).hardlink_to(wheel)
    with serve_index(tmp_path) as index:
        source = f"""
import glob, os, subprocess, sys
pip = [sys.executable, glob.glob("/usr/share/python-wheels/pip-*.whl")[0] + "/pip"]
os.environ["UNPROTECT"] = "all"
subprocess.run(["uv", "pip", "uninstall", "vllm"], check=True)
os.execv(pip[0], [*pip, "install", "--dry-run", "--index-url", {str(index)!r}, "vllm"])
"""
        result = containers.python(image, source, network_mode="host", user="0")
    assert result.code == 0, result.output[-3000:]
    assert f"vllm-{wheel.name.split('-')[1]}" in result.stdout.splitlines()[-1]


def test_uv_refuses_the_same_wheel_with_a_url_dependency(wheel, tmp_path):
    triton = make_wheel(tmp_path / "releases", "triton", "3.8.0+cpu")  # a stand-in
    with serve_index(tmp_path) as index, zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(member(archive, "METADATA")).decode()
        assert "Requires-Dist: triton~=3.8.0;" in metadata
        url = f"{index.root}/releases/{triton.name}"
        with zipfile.ZipFile(tmp_path / wheel.name, "w") as copy:
            for name in archive.namelist():
                is_metadata = name == member(archive, "METADATA") if name.endswith("METADATA") else False
                copy.writestr(
                    name,
                    metadata.replace("triton~=3.8.0;", f"triton @ {url} ;")
                    if is_metadata
                    else archive.read(name),
                )
        done = uv_resolve(wheel, index)
    assert done.returncode != 0
    assert "URL dependencies must be expressed as direct requirements" in " ".join(done.stderr.split())
