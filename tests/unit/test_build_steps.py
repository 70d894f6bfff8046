"""The recipes that `build` hands to buildx, with the engine and buildx replaced."""

from itertools import count
from types import SimpleNamespace

import pytest

from vllm_images import build
from vllm_images.build import buildx
from vllm_images.build.request import Request
from vllm_images.network import Network
from vllm_tools.spec.errors import ToolError


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """An x86 engine on an x86 host. `ran` holds each recipe that it was given."""
    info = {"Architecture": "x86_64", "DockerRootDir": tmp_path / "elsewhere"}
    engine = SimpleNamespace(info=info, inspect_image=lambda _: None, ran=[])

    def run_target(recipe, *_):
        engine.ran.append(recipe)
        if recipe.request.patches and recipe.choices.kernels == "prebuilt":
            raise ToolError(
                "the prebuilt kernels cannot take your changes", "any text", code="kernels-changed"
            )

    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(build, "connect", lambda: engine)
    monkeypatch.setattr(build, "host_network", Network)
    monkeypatch.setattr(build, "run_target", run_target)
    monkeypatch.setattr(buildx, "inspect_builder", lambda *_: buildx.Builder())
    return engine


def test_the_engine_decides_the_architecture(engine):
    engine.info["Architecture"] = "aarch64"
    build.build(Request(sources="upstream"))
    assert [recipe.choices.arch for recipe in engine.ran] == ["aarch64"]


def test_turning_to_the_compiler_does_not_refresh_again(engine, monkeypatch, tmp_path):
    stamps = count()
    monkeypatch.setattr(build, "_refresh_stamp", lambda _: {"REFRESH": str(next(stamps))})
    (tmp_path / "kernel.patch").touch()
    build.build(Request(sources="upstream", patches=[tmp_path / "kernel.patch"], refresh=True))
    assert [(recipe.arguments["KERNELS"], recipe.arguments["REFRESH"]) for recipe in engine.ran] == [
        ("prebuilt", "0"),
        ("compiled", "0"),
    ]
