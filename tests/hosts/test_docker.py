"""A user who is not root builds and serves on a current Docker, with the tiny locks and the stand-in vLLM."""

import json
import re
from urllib.parse import urlsplit

import pytest

from support import tiny_model
from support.command import fails, succeeds
from support.containers import wait_for
from support.serving import MODEL
from support.stand_in_server import NAME, answer_to
from support.user_host import BASE, DOCKER_ROOT, GB, HOME, IMAGE_STORE
from support.user_host.habits import QUESTION, ask, documented_line, paste_the_suggestion, serve_once
from vllm_images.network import host_network


def inspect(host, name):
    return json.loads(host.output("docker", "inspect", name))[0]


def test_make_serve_builds_and_answers_through_the_published_port(first_serve):
    assert "Sources: upstream" in first_serve.said
    assert first_serve.answer == answer_to(QUESTION)
    ports = first_serve.container["NetworkSettings"]["Ports"]
    assert ports == {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": "8000"}]}


def test_ctrl_c_ends_make_serve_and_leaves_no_container(first_serve):
    assert "error:" not in first_serve.said
    assert first_serve.containers_left == []


def test_no_registry_is_asked_for_a_base_that_the_engine_has(first_serve):
    assert first_serve.refused_names == []


def test_the_printed_size_is_that_of_the_unpacked_files(host, first_serve):
    printed = float(re.search(r"Built vllm-openai:cpu .*, ([\d.]+) GB", first_serve.said)[1]) * GB
    measure = ["--user=0", "--entrypoint=du", "vllm-openai:cpu", "-sx", "--block-size=1", "/"]
    unpacked = int(host.output("docker", "run", "--rm", *measure).split()[0])
    assert printed == pytest.approx(unpacked, rel=0.03)
    assert inspect(host, "vllm-openai:cpu")["Size"] < unpacked / 2


@pytest.fixture(scope="module")
def cuda_image(host, command, cuda):
    with host.refusing_nothing():
        succeeds(host.run(command, "build", *cuda.options, env=cuda.variables))
    return "vllm-openai:cuda"


@pytest.fixture(scope="module")
def cpu_image(first_serve):
    return "vllm-openai:cpu"


def test_the_command_builds_the_cuda_image(host, cuda_image):
    assert inspect(host, cuda_image)["Config"]["Labels"]["vllm-images.device"] == "cuda"
    assert "Cuda compilation tools" in host.output("docker", "run", "--rm", cuda_image, "nvcc", "--version")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_plain_docker_build_gives_the_commands_image(host, device, request):
    image, inputs = request.getfixturevalue(f"{device}_image"), request.getfixturevalue(device)
    line = documented_line(r"docker build -f docker/Dockerfile\.cpu ", *inputs.plain_options)
    names = {"docker/Dockerfile.cpu": f"docker/Dockerfile.{device}", "vllm-openai:cpu": f"plain:{device}"}
    with host.refusing_nothing():
        succeeds(host.run(*(names.get(word, word) for word in line)))
    plain, ours = inspect(host, f"plain:{device}"), inspect(host, image)
    assert ours["Config"]["Labels"].pop("org.opencontainers.image.base.name")  # Only the command sets it.
    assert (plain["RootFS"], plain["Config"]) == (ours["RootFS"], ours["Config"])


def test_the_documented_docker_run_answers_and_turns_healthy(host, cpu_image):
    line = documented_line(r"docker run .*-p 127.0.0.1:8000:8000 .* vllm-openai:cpu \w+/", "--name=by-hand")
    with host.started(*line) as job:
        assert ask(host, 8000, MODEL) == answer_to(QUESTION)
        wait_for(lambda: inspect(host, "by-hand")["State"]["Health"]["Status"] == "healthy", 60, "health")
        host.output("docker", "stop", "by-hand")
        assert job.process.wait(60) == 0, job.said


def test_compose_publishes_a_healthy_server_and_stops_it(host, cpu_image):
    def compose(*words):
        return host.output("docker", "compose", "--file=deploy/compose.yaml", *words, env={"PORT": 8100})

    try:
        with host.refusing_nothing():
            compose("up", "--wait")
        assert ask(host, 8100, MODEL) == answer_to(QUESTION)
        compose("stop")
        assert inspect(host, compose("ps", "--all", "--quiet"))["State"]["ExitCode"] == 0
    finally:
        compose("down", "--volumes", "--timeout=0")


@pytest.mark.parametrize(("device", "estimate"), [("cpu", 21), ("cuda", 32)])
def test_a_full_disk_under_containerd_is_refused_with_an_estimate(host, command, device, estimate, request):
    inputs = request.getfixturevalue(device)
    with host.only_free(IMAGE_STORE, GB):
        message = fails(host.run(command, "build", *inputs.options, env=inputs.variables))
    assert f"Only 1.0 GB are free in {IMAGE_STORE}. A first build needs about {estimate} GB." in message


def test_a_tight_disk_is_a_warning_only_where_the_images_are(host, command, cpu, cpu_image):
    with host.only_free(IMAGE_STORE, 11 * GB), host.only_free(DOCKER_ROOT, 5 * GB):
        said = succeeds(host.run(command, "build", env=cpu.variables))
    assert re.findall(r"[\d.]+ GB are free in [\w/]+", said) == [f"11.0 GB are free in {IMAGE_STORE}"]


@pytest.fixture
def proxy(host):
    """A proxy that only the host's loopback reaches, as cntlm and `ssh -L` give. Its log names each request."""
    host.path(f"{HOME}/proxy.conf").write_text("Listen 127.0.0.1\nPort 3128\n")
    with host.started("tinyproxy", "-d", "-c", f"{HOME}/proxy.conf") as job:
        job.wait_to_say("Accepting connections")
        yield job


THROUGH_THE_PROXY = dict.fromkeys(("http_proxy", "https_proxy"), "http://127.0.0.1:3128")


def test_a_build_step_reaches_a_proxy_on_loopback(host, command, cpu, proxy):
    """Such a build shares no layer with the others, so this test ends it at apt's first request."""
    with host.started(command, "build", "--no-cache", "--tag=proxied", env=cpu.variables | THROUGH_THE_PROXY):
        proxy.wait_to_say(urlsplit(host_network().debian_mirror).hostname)


@pytest.mark.slow
def test_a_whole_build_downloads_through_a_proxy_on_loopback(host, command, cpu, proxy):
    succeeds(host.run(command, "build", "--tag=proxied", env=cpu.variables | THROUGH_THE_PROXY))
    assert re.search(r"GET http://\S+/torchvision-\S+\.whl", proxy.said)
    assert "3128" not in host.output("docker", "history", "--no-trunc", "proxied")


def test_a_server_reaches_a_proxy_on_loopback(host, command, cpu, cpu_image, proxy):
    with host.started(command, "serve", "--image", cpu_image, env=THROUGH_THE_PROXY) as job:
        assert paste_the_suggestion(host, job, THROUGH_THE_PROXY) == answer_to(QUESTION)
        container = re.search(r"vllm-images-serve-\S+\w", job.said)[0]
        page = f"{cpu.variables['TORCH_INDEX']}/torchaudio/"
        fetch = f"import urllib.request; urllib.request.urlopen({page!r})"
        host.output("docker", "exec", container, "python", "-c", fetch)
    assert f"GET {page}" in proxy.said


@pytest.mark.slow
def test_an_offline_build_on_an_engine_without_the_base_looks_up_no_name(host, command, cpu):
    with host.refusing_nothing():
        succeeds(host.run(command, "fetch", f"{HOME}/bundle", env=cpu.variables))
    base = json.loads(host.path(f"{HOME}/bundle/manifest.json").read_text())["base"]
    host.output("docker", "rmi", base, BASE)
    try:
        before = host.lookups()
        succeeds(host.run(command, "build", "--offline", f"{HOME}/bundle", "--tag=offline"))
        assert host.lookups() == before
    finally:
        host.load_base("docker")
    assert host.output("docker", "run", "--rm", "offline", "vllm", "--version") == NAME


def test_a_private_model_folder_is_built_in_warmed_and_served(host, command, cpu, cpu_image, tmp_path):
    model = host.upload(tiny_model.write_model(tmp_path / "model"), "my model")
    host.output("chmod", "-R", "go=", model)
    with host.refusing_nothing():
        succeeds(host.run(command, "build", "--model", model, "--tag", "mine", env=cpu.variables))
        strict = ["sh", "-c", 'umask 077 && exec "$@"', "sh"]
        assert "It compiled nothing." in succeeds(
            host.run(*strict, command, "warm", "mine", "--tag", "mine:warm")
        )
    served = serve_once(host, command, "serve", "--image", "mine:warm", env={"VLLM_IMAGES_VOLUME": "empty"})
    assert served.answer == answer_to(QUESTION)
    assert "found its kernel" in served.said
    assert "is serving my model" in served.said
