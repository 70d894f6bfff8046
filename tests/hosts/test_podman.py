"""The Podman section of docs/engine.md, followed with rootless Podman on the tiny locks."""

import json
import shlex
import signal
from contextlib import nullcontext

import pytest

from support import manual
from support.command import fails, succeeds
from support.containers import wait_for
from support.serving import MODEL
from support.stand_in_server import answer_to
from support.user_host import CHECKOUT, HOME
from support.user_host.habits import QUESTION, ask, documented_line, serve_once
from support.wheels import make_wheel

SOCKET = "/run/user/1000/podman.sock"
# Like the one in the podman-docker package, it says so on every call.
SHIM = '#!/bin/sh\necho "This docker command is Podman." >&2\nexec podman "$@"\n'


@pytest.fixture(scope="module")
def podman(host):
    host.load_base("podman")
    return host


def build(host, pattern, inputs, without=None):
    line = documented_line(f"podman build {pattern}", "--pull=never", *inputs.plain_options)
    with host.refusing_nothing():
        return host.run(*(word for word in line if word != without))


def health_check(host, image):
    (details,) = json.loads(host.output("podman", "image", "inspect", image))
    return details.get("Healthcheck", {}).get("Test")


@pytest.fixture(scope="module")
def image(podman, cpu):
    succeeds(build(podman, r".* -f docker/Dockerfile\.cpu ", cpu))
    return "vllm-openai:cpu"


def test_the_cpu_image_keeps_its_health_check_and_answers_through_a_port(host, image):
    assert health_check(host, image) == ["CMD", "vllm-health"]
    with host.started(*documented_line("podman run ", "--name=by-hand")) as job:
        assert ask(host, 8000, MODEL) == answer_to(QUESTION)
        succeeds(host.run("podman", "healthcheck", "run", "by-hand"))
        host.output("podman", "stop", "by-hand")
        assert job.process.wait(60) == 0, job.said


@pytest.fixture(scope="module", params=["podman alone", "podman-docker", "socket"])
def no_docker_engine(host, request):
    """The variables of a user who has Podman in one of the documented ways, and no buildx."""
    folder = f"{HOME}/{request.param.replace(' ', '-')}"
    programs = host.path(f"{folder}/bin")
    programs.mkdir(parents=True)
    for program in host.path("/usr/bin").iterdir():
        if program.name != "docker" or request.param == "socket":
            (programs / program.name).symlink_to(f"/usr/bin/{program.name}")
    variables = {"PATH": f"{CHECKOUT}/.venv/bin:{folder}/bin:/usr/sbin"}
    service = nullcontext()
    if request.param == "podman-docker":
        (programs / "docker").write_text(SHIM)
        (programs / "docker").chmod(0o755)
    elif request.param == "socket":
        # The user's plugins hide the system's, and this one cannot be run.
        host.path(f"{folder}/cli-plugins").mkdir()
        host.path(f"{folder}/cli-plugins/docker-buildx").touch()
        variables |= {"DOCKER_HOST": f"unix://{SOCKET}", "DOCKER_CONFIG": folder}
        service = host.started("podman", "system", "service", "--time=0", f"unix://{SOCKET}")
    with service:
        wait_for(lambda: request.param != "socket" or host.path(SOCKET).exists(), 30, "Podman's socket")
        yield variables


def test_serve_needs_no_buildx(host, command, image, no_docker_engine):
    (line,) = (line for line in manual.commands(manual.read("engine.md")) if " serve " in line)
    served = serve_once(host, *shlex.split(line), engine="podman", env=no_docker_engine)
    assert served.answer == answer_to(QUESTION)
    assert (served.status, served.containers_left) == (128 + signal.SIGINT, [])


def test_the_doctor_needs_no_buildx(host, command, image, no_docker_engine):
    done = host.run(command, "doctor", image, "--json", env=no_docker_engine)
    # The stand-ins have no kernels, so the image is not healthy.
    assert done.returncode == 1, done.stderr
    statuses = {finding["check"]: finding["status"] for finding in json.loads(done.stdout)["findings"]}
    assert statuses["lock"] == "ok", statuses


def test_a_build_through_the_command_is_refused_with_the_way_to_do_it(host, command, cpu, no_docker_engine):
    assert "docs/engine.md" in fails(host.run(command, "build", env=cpu.variables | no_docker_engine))


@pytest.mark.slow
def test_the_cuda_image_keeps_its_health_check(podman, cuda):
    succeeds(build(podman, r".* -f docker/Dockerfile\.cuda ", cuda))
    assert health_check(podman, "vllm-openai:cuda") == ["CMD", "vllm-health"]
    version = podman.output("podman", "run", "--rm", "vllm-openai:cuda", "nvcc", "--version")
    assert "Cuda compilation tools" in version


@pytest.mark.slow
def test_a_rebuild_gives_the_new_image_or_fails(podman, cpu, tmp_path):
    def built_with(answer, without=None):
        make_wheel(tmp_path, "plugin", "1.0", {"plugin.py": f"print({answer!r})\n"})
        podman.upload(tmp_path, "vllm-images/wheels")
        return build(podman, ".* wheelhouse=", cpu, without=without)

    for answer in ("old", "new"):
        refused = built_with(answer, without="--layers=false")
        assert refused.returncode and "add --layers=false" in refused.stderr
        succeeds(built_with(answer))
        assert podman.output("podman", "run", "--rm", "vllm-openai:cpu", "python", "-m", "plugin") == answer
