"""A file that is absurdly large or deep is refused with a message, whatever its kind."""

import os

import pytest

import strip_pins
from support.command import fails, vllm_images
from support.projects import write_image_file
from vllm_images import offline
from vllm_images.image_file import files, metadata, model
from vllm_tools.common.model import lock
from vllm_tools.plan.pins import read_release
from vllm_tools.spec.errors import ToolError

JSON_READERS = {
    offline.MANIFEST: lambda folder: offline.Folder(folder).manifest,
    lock.NAME: lock.read_lock,
    "release.json": lambda folder: read_release(folder.parent, folder.name),
}


def huge(path):
    path.touch()
    os.truncate(path, 2**36)
    return path


@pytest.mark.parametrize("name", JSON_READERS)
def test_a_stored_json_file(tmp_path, name):
    (tmp_path / name).write_text("[" * 100_000)
    with pytest.raises(ToolError, match="damaged"):
        JSON_READERS[name](tmp_path)
    huge(tmp_path / name)
    with pytest.raises(ToolError, match="larger than 8 MiB"):
        JSON_READERS[name](tmp_path)


def test_a_projects_pyproject(tmp_path):
    (tmp_path / "pyproject.toml").write_text("a = " + "[" * 5000)
    with pytest.raises(ToolError, match="nested too deeply"):
        metadata.build_requirements(tmp_path)


def test_a_certificate(tmp_path):
    path = write_image_file(tmp_path, certificates=[huge(tmp_path / "ca.pem").name])
    with pytest.raises(ToolError, match="larger than 8 MiB"):
        files.certificates(model.read(path))


def test_a_patch(tmp_path):
    options = ("--device", "cuda", "--patch", huge(tmp_path / "fix.patch"))
    assert "larger than 128 MiB" in fails(vllm_images("build", "--print", *options))


def test_a_marker_for_strip_pins(tmp_path, capsys):
    (tmp_path / "deep.txt").write_text(f"a; {'(' * 2000}os_name == 'a'{')' * 2000}")
    assert strip_pins.main([str(tmp_path / "deep.txt")]) == 2
    assert "deep.txt:1" in capsys.readouterr().err
