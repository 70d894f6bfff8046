"""What `vllm-images build` decides and refuses before it needs an engine."""

import shutil
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.builds import printed_command
from support.command import fails, succeeds, vllm_images
from support.loopback import answering
from support.stand_ins import stand_in_triton, upstream_hosts
from vllm_images import state
from vllm_images.build.disk import check_disk
from vllm_images.build.failures import explain_failure
from vllm_images.build.progress import Log
from vllm_images.build.recipe import make_recipe
from vllm_images.build.request import Request, dockerfile_default
from vllm_images.build.sources import probe
from vllm_images.model import Model
from vllm_images.network import Network
from vllm_tools.spec.devices import RELEASE
from vllm_tools.spec.errors import ToolError


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


def build_arguments(*options, env=None):
    words = printed_command("--platform", "linux/amd64", *options, env=env)
    return dict(
        word.removeprefix("--build-arg=").partition("=")[::2]
        for word in words
        if word.startswith("--build-arg=")
    )


def test_pypi_builds_the_newest_release_only_with_triton_cpu(tmp_path):
    assert build_arguments()["RELEASE"] == "0.33.0"
    stand_in_triton(tmp_path)
    arguments = build_arguments("--wheelhouse", tmp_path)
    assert (arguments["RELEASE"], arguments["TRITON_CPU"]) == (RELEASE, "yes")


def test_both_devices_default_to_one_release():
    assert dockerfile_default("cpu", "RELEASE", "upstream") == dockerfile_default("cuda", "RELEASE")


def test_a_pushed_image_runs_on_any_cpu():
    assert build_arguments("--push", "--tag", "example.com/vllm")["CPU_ISA"] == "all"


def test_a_printed_build_keeps_the_last_refresh():
    assert "REFRESH" not in build_arguments()
    assert state.refresh_stamp(renew=True) == build_arguments()["REFRESH"]


def test_users_text_stays_one_argument():
    requirement = "timm>=1,<2; os_name != '$(reboot)'"
    assert build_arguments("--with", requirement, "--with", "gguf")["WITH"] == f"gguf\n{requirement}"


def test_a_proxy_goes_by_name_and_a_login_as_a_secret():
    env = {
        "HTTPS_PROXY": "http://me:hunter2@127.0.0.1:9",
        "PYPI_INDEX": "https://me:hunter2@example.com/simple",
    }
    command = printed_command(env=env)
    assert {"--build-arg=HTTPS_PROXY", "--build-arg=PYPI_INDEX=https://example.com/simple"} <= set(command)
    assert "id=netrc,env=VLLM_IMAGES_NETRC" in command
    assert "hunter2" not in " ".join(command)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "tpu"], "cpu, cuda"),
        (["--target", "vllm-prod"], "vllm-openai, vllm-test"),
        (["--release", "0.1"], "vllm-images lock 0.1"),
        (["--release", "0.35.0", "--platform", "linux/amd64"], "releases/download/v3.8.0/triton-3.8.0+cpu"),
        (["--sources", "conda"], "auto, upstream, pypi"),
        (["--platform", "windows"], "linux/amd64"),
        (["--cpu-isa", "sse"], "native, all"),
        (["--extra", "vidoe"], "audio, bench, nixl, ray, rdma, runai, video"),
        (["--with", "./a.whl"], "--wheelhouse"),
        (["--with", "a @ https://me:pw@example.com/a.whl"], "netrc"),
        (["--push"], "--tag"),
        (["--tag", "x", "--target", "vllm-test", "--target", "vllm-dev"], "one image"),
        (["--device", "cuda", "--cpu-isa", "all"], "does not apply"),
        (["--wheelhouse", "no such folder"], "is not a folder"),
        (["--source", "."], "vllm/__init__.py"),
        (["--patch", "no such file"], "is not a file"),
        (["--offline", "."], "not a complete offline folder"),
        (["--offline", ".", "--refresh"], "fetch --refresh"),
    ],
)
def test_bad_input_ends_in_one_message(options, message):
    assert message in fails(vllm_images("build", *options))


def test_auto_asks_once_and_remembers(tmp_path):
    with upstream_hosts(tmp_path) as hosts:
        env = hosts.environment | {"SOURCES": "auto"}
        assert "Sources: upstream, because" in vllm_images("build", env=env).stderr
        assert all(server.requests[-1].path.endswith(".whl") for server in hosts.servers.values())
    assert build_arguments(env=env)["SOURCES"] == "upstream"  # although the hosts have gone

    (tmp_path / "state/sources").unlink()
    said = succeeds(vllm_images("build", "--print", env=env))
    assert "Sources: pypi, because upstream is out of reach (127.0.0.1:" in said


def test_an_explicit_choice_probes_nothing(tmp_path):
    with upstream_hosts(tmp_path) as hosts:
        assert build_arguments(env=hosts.environment)["SOURCES"] == "upstream"
        assert not any(server.requests for server in hosts.servers.values())


def test_the_probe_is_fooled_by_neither_a_login_page_nor_silence(monkeypatch):
    monkeypatch.setattr("vllm_images.build.sources.DEADLINE", 1)
    page = (200, {}, b"<html>Sign in</html>")
    with (
        answering({"/a.whl": page, "/torch/": page}) as portal,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        quiet = f"http://127.0.0.1:{silent.getsockname()[1]}/a.whl"
        problems, _ = probe(Network(), [f"{portal.url}/a.whl", f"{portal.url}/torch/", quiet])
    assert [problem.split(": ")[1] for problem in problems] == [
        "its answer is not a wheel",
        "it lists no wheel",
        "no answer within 1 s",
    ]


def test_a_full_disk_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.raises(ToolError, match=r"Only 1\.0 GB are free"):
        check_disk(SimpleNamespace(info={"DockerRootDir": tmp_path}), Request())


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("error: Failed to write: No space left on device (os error 28)", "disk is full"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "out of memory"),
        ("E: The repository 'http://mirror trixie Release' is not signed.", "signature cannot be verified"),
        ("W: The repository 'http://mirror trixie Release' is not signed.", "The build failed"),
        ("x.cpp:3:1: error: expected ';'", "expected ';'"),
    ],
)
def test_a_failed_step_is_explained(tmp_path, output, cause):
    log = Log(tmp_path / "log")
    for line in [
        "#7 [compile 1/1] RUN x",
        f"#7 1.5 {output}",
        "#7 ERROR: process did not complete",
        "#8 CANCELED",
    ]:
        log.read(line)
    assert cause in explain_failure(log).cause
    assert "Step: compile" in explain_failure(log).cause


@pytest.mark.parametrize(
    ("name", "word"),
    [("org/SmolLM2 135M@main", "smollm2-135m"), ("0.33.0", "model-0.33.0"), ("模型", "model")],
)
def test_a_model_image_does_not_take_the_stock_tags(name, word):
    stock = make_recipe(Request(sources="pypi"), Network(), "x86_64")
    recipe = replace(stock, request=Request(model=Model(name)))
    assert recipe.tags("vllm-openai") == [f"vllm-openai:{word}-cpu"]
    assert recipe.tags("vllm-test") == stock.tags("vllm-test")
    assert replace(stock, request=Request(model=Model(name), tags=["mine"])).tags("vllm-openai") == ["mine"]
