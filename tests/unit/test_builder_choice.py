"""What a build is given on each kind of engine and builder: its base, network, instruction set and tags."""

import shlex
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from support.scripted_docker import scripted_docker
from vllm_images import build, cli, network
from vllm_images.build import buildx, recipe
from vllm_images.build.request import Request
from vllm_images.network import Network

CONTEXT = "context inspect --format={{.Endpoints.docker.Host}}"
ENGINE = {
    "version": "",
    "info": {
        "Architecture": "x86_64",
        "DockerRootDir": "/absent",
        "ClientInfo": {"Plugins": [{"Name": "buildx"}]},
    },
    "image inspect": (1, "No such image"),
    f"{CONTEXT} -- far": "ssh://me@builder.example",
    CONTEXT: "unix:///var/run/docker.sock",
}


@pytest.fixture(autouse=True)
def bare_host(monkeypatch, tmp_path):
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "BUILDX_BUILDER", *network.PROXY_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SOURCES", "pypi")
    monkeypatch.setenv("BASE_IMAGE", "mine:13")
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(build, "host_network", Network)
    monkeypatch.setattr(recipe, "native_isa", lambda _: "avx2")


def printed(*options):
    done = CliRunner().invoke(cli.app, ["build", "--print", *options], catch_exceptions=False)
    return shlex.split(done.stdout)


def tags(*options):
    return [word.removeprefix("--tag=") for word in printed(*options) if word.startswith("--tag=")]


def planned(host=None, **options):
    return recipe.make_recipe(Request(sources="pypi", **options), host or Network(), "x86_64")


def test_every_tag_is_given():
    assert tags("--tag", "a", "--tag", "b:1", "--tag", "a") == ["a", "b:1"]


def test_only_a_cpu_build_from_pypi_gets_the_pypi_tag():
    assert tags("--release=0.33.0") == [
        "vllm-openai:cpu",
        "vllm-openai:0.33.0-cpu",
        "vllm-openai:0.33.0-cpu-pypi",
    ]
    assert tags("--release=0.33.0", "--sources=upstream") == ["vllm-openai:cpu", "vllm-openai:0.33.0-cpu"]
    assert tags("--release=0.33.0", "--device=cuda") == ["vllm-openai:cuda", "vllm-openai:0.33.0-cuda"]


def test_a_base_in_the_engine_is_named_so_that_no_registry_is_asked():
    local = replace(planned(refresh=True), contexts={"base": "docker-image://local:1"})
    command = buildx.arguments(local, "vllm-openai", buildx.Builder())
    assert [word for word in command if "base" in word.lower() and "--label" not in word] == [
        "--build-arg=BASE_IMAGE=local:1"
    ]
    assert "--pull" not in command
    assert "--pull" in printed("--refresh")


@pytest.mark.parametrize(
    ("driver", "endpoint", "isa"),
    [
        ("docker", "default", "avx2"),
        ("docker-container", "unix:///var/run/docker.sock", "avx2"),
        ("docker", "far", "all"),
        ("docker-container", "far", "all"),
        ("remote", "tcp://builder.example:1234", "all"),
        ("kubernetes", "kubernetes:///pool?deployment=a", "all"),
    ],
)
def test_only_a_local_builder_gets_this_machines_instruction_set(
    monkeypatch, tmp_path, driver, endpoint, isa
):
    described = f"Name: b\nDriver:   {driver}\n\nNodes:\nName: b0\nEndpoint:   {endpoint}\n"
    scripted_docker(tmp_path, ENGINE | {"buildx inspect": described})
    ran = []
    monkeypatch.setattr(build, "run_target", lambda recipe, *_: ran.append(recipe.arguments["CPU_ISA"]))
    build.build(Request(sources="pypi"))
    build.build(Request(sources="pypi", cpu_isa="avx512"))
    assert ran == [isa, "avx512"]
    assert f"--build-arg=CPU_ISA={isa}" in printed()


def test_a_printed_command_follows_a_remote_context_that_does_not_answer(tmp_path):
    assert "--build-arg=CPU_ISA=avx2" in printed()
    assert "--build-arg=CPU_ISA=all" in printed("--builder=unknown")
    scripted_docker(tmp_path, {CONTEXT: "ssh://builder.example"})
    assert "--build-arg=CPU_ISA=all" in printed()


@pytest.mark.parametrize(
    ("variable", "value", "on_loopback"),
    [
        ("HTTPS_PROXY", "http://127.0.0.1:3128", True),
        ("http_proxy", "me:pw@localhost:3128", True),
        ("ALL_PROXY", "socks5://[::1]:1080", True),
        ("HTTPS_PROXY", "http://localhost.example:3128", False),
        ("NO_PROXY", "localhost", False),
    ],
)
def test_a_proxy_on_loopback_takes_the_build_off_the_bridge(
    monkeypatch, capsys, variable, value, on_loopback
):
    monkeypatch.setenv(variable, value)
    behind_it = planned(Network(proxy_variables=[variable]))
    assert ("--network=host" in buildx.arguments(behind_it, "vllm-openai", buildx.Builder())) == on_loopback
    buildx.check_builder(behind_it, buildx.Builder(reaches_loopback=False))
    assert (f"loopback ({variable})" in capsys.readouterr().err) == on_loopback
