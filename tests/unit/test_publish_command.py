"""What `vllm-images publish` decides and refuses before it needs an engine."""

import shutil

import pytest
from typer.testing import CliRunner

from vllm_images.build import buildx
from vllm_images.build.recipe import make_recipe
from vllm_images.build.request import Request
from vllm_images.cli import app
from vllm_images.network import Network
from vllm_images.paths import CONTEXT
from vllm_images.publish import cosign
from vllm_images.publish.registry import repositories
from vllm_tools.spec.errors import ToolError

TAG = "--tag=registry.example.com/ml/vllm:1"


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    """It has no engine, no cosign and no CI identity."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    for name in (*cosign.IDENTITIES, "COSIGN_TLOG_UPLOAD"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def installed(tmp_path):
    (tmp_path / "cosign").write_text("#!/bin/sh\n")
    (tmp_path / "cosign").chmod(0o755)


def refusal(*arguments):
    done = CliRunner().invoke(app, arguments)
    assert isinstance(done.exception, ToolError) and not done.stdout, done.output
    return done.exception.exit_code, done.exception.report()


def test_a_missing_cosign_is_named_with_how_to_install_it():
    status, said = refusal("publish", "image", TAG, "--key=cosign.key")
    assert status == 2 and "no-cosign" in said and "apt-get install cosign" in said


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["publish", TAG, "--unsigned"], "no vllm-image.toml here, and no IMAGE"),
        (["publish", "image", "--unsigned"], "Add --tag"),
        (["publish", "image", "--tag=team/vllm:1", "--unsigned"], "Docker Hub's REGISTRY is docker.io"),
        (["publish", "image", TAG, "--unsigned", "--key=a"], "Give one of them"),
        (["publish", "image", TAG], "id-token: write"),
        (["publish", "image", TAG, "--key="], "--key is empty"),
        (["test"], "no IMAGE"),
        (["test", "image", "--file=a.toml"], "Give one of them"),
    ],
)
def test_bad_input_is_refused_with_status_2(installed, arguments, words):
    status, said = refusal(*arguments)
    assert status == 2 and words in said


def test_a_named_image_is_not_warmed_without_a_new_name():
    assert "Add --tag" in refusal("warm", "image")[1]


@pytest.mark.parametrize(
    ("given", "image", "words"),
    [
        ("-- a/b --seed 1", "built", "a/b --seed 1"),
        ("-- --seed 1", "built", "--seed 1"),
        ("mine -- a/b", "mine", "a/b"),
        ("mine a/b", "mine", "a/b"),
    ],
)
def test_warm_takes_no_word_after_the_dashes_for_an_image(given, image, words, monkeypatch):
    calls = []
    monkeypatch.setattr("vllm_images.cli._image_or_built", lambda image, *_: image or "built")
    monkeypatch.setattr("vllm_images.engine.connect", lambda **_: None)
    monkeypatch.setattr("vllm_images.warm.warm", lambda *arguments: calls.append(arguments))
    CliRunner().invoke(app, ["warm", "--tag=new", *given.split()])
    assert calls == [(None, image, "new", words.split())]


def test_a_stale_lock_is_a_failed_check(tmp_path):
    file = shutil.copytree(CONTEXT / "examples/team", tmp_path / "team") / "vllm-image.toml"
    file.write_text(file.read_text().replace("humanize", "cowsay"))
    status, said = refusal("publish", f"--file={file}", TAG, "--unsigned")
    assert status == 1 and "stale-lock" in said


def test_only_a_signature_without_a_key_goes_to_the_public_log_unasked(installed, monkeypatch):
    monkeypatch.setenv("SIGSTORE_ID_TOKEN", "a token")
    assert cosign.ready(None).env["COSIGN_TLOG_UPLOAD"] == "true"
    assert cosign.ready("awskms:///alias/images").env["COSIGN_TLOG_UPLOAD"] == "false"
    monkeypatch.setenv("COSIGN_TLOG_UPLOAD", "true")
    assert cosign.ready("awskms:///alias/images").env["COSIGN_TLOG_UPLOAD"] == "true"


@pytest.mark.parametrize(
    "repository", ["localhost/a", "registry:5000/a/b_c", "docker.io/a/b", "[::1]:5000/a--b"]
)
def test_a_tag_has_a_repository(repository):
    tags = [repository, f"{repository}:V1.0_a-b"]
    assert repositories(tags) == dict.fromkeys(tags, repository)


@pytest.mark.parametrize(
    "tag",
    ["vllm:1", "a.io", "a.io/Team:1", "https://a.io/b", "a.io/b:1 ", "a.io/b:", f"a.io/b@sha256:{'0' * 64}"],
)
def test_what_is_not_a_tag_in_a_registry_is_refused(tag):
    with pytest.raises(ToolError, match="is not a tag in a registry"):
        repositories([tag])


@pytest.mark.parametrize(("device", "argument"), [("cpu", "CPU_ISA"), ("cuda", "GPU")])
def test_the_image_is_built_for_every_machine_and_is_not_pushed_by_its_build(monkeypatch, device, argument):
    monkeypatch.setattr("vllm_images.gpus.local_targets", lambda: ["9.0"])
    recipe = make_recipe(Request(device, sources="pypi", published=True), Network(), "x86_64")
    assert recipe.arguments[argument] == "all"
    output = buildx.arguments(recipe, "vllm-openai", buildx.Builder())[-2]
    assert "compression=zstd" in output and "push" not in output
