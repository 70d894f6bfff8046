"""How caches and builders are spelt for buildx."""

import pytest

from vllm_images.build import buildx
from vllm_images.build.recipe import make_recipe
from vllm_images.build.request import Request
from vllm_images.network import host_network
from vllm_tools.spec.errors import ToolError


def recipe(**options):
    return make_recipe(Request(device="cuda", **options), host_network(), "x86_64")


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (
            "example.com/c:1",
            "type=registry,ref=example.com/c:1,mode=max,compression=zstd,force-compression=true",
        ),
        (
            'type=local,"dest=a, b",mode=min',
            'type=local,"dest=a, b",mode=min,compression=zstd,force-compression=true',
        ),
        ("type=inline", "type=inline"),
    ],
)
def test_an_exported_cache_holds_every_stage_unless_told_otherwise(given, sent):
    assert f"--cache-to={sent}" in buildx.arguments(recipe(cache_to=[given]), "vllm-openai", buildx.Builder())


@pytest.mark.parametrize("given", ["", "ref=example.com/c", "type=local,dest"])
def test_a_malformed_cache_is_refused(given):
    with pytest.raises(ToolError, match="neither an image's name"):
        buildx.check_builder(recipe(cache_to=[given]), buildx.Builder())


def test_the_classic_store_exports_only_an_inline_cache():
    classic = buildx.Builder(full_exporter=False)
    buildx.check_builder(recipe(cache_to=["type=inline"]), classic)
    with pytest.raises(ToolError, match="cannot export a build cache"):
        buildx.check_builder(recipe(cache_to=["example.com/c"]), classic)


def test_targets_that_share_a_cache_are_warned_of(capsys):
    shared = recipe(targets=["vllm-openai", "vllm-test"], cache_to=["example.com/c"])
    buildx.check_builder(shared, buildx.Builder())
    assert "only vllm-test's remains" in " ".join(capsys.readouterr().err.split())
