"""A compile that would give something else than was asked for is refused before it starts."""

import pytest

from support.tiny_source import write_files
from vllm_tools.common.kernels.cuda import in_place
from vllm_tools.spec.errors import ToolError

PIN = "cmake/external_projects/attention.cmake"


def test_a_rebuild_refuses_a_changed_external_project(tmp_path, monkeypatch):
    write_files(tmp_path, {f"image/{PIN}": "# a pin\n", f"checkout/{PIN}": "# another pin\n"})
    monkeypatch.setattr(in_place, "IMAGES_SOURCE", tmp_path / "image")
    with pytest.raises(ToolError, match=f"{PIN} belong to an external project"):
        in_place.rebuild(tmp_path / "checkout", tmp_path, tmp_path, ["h100"], everything=False)
