"""Faults planted in the Dockerfile or its inputs, on the tiny lock. Each must stop the build with our message."""

import re

import pytest

from support import builds
from support.command import fails, vllm_images
from support.stand_ins import MISSING_LIBRARY, NEWER_LIBSTDCXX, stand_in_vllm
from support.wheels import make_wheel
from vllm_images.build.request import dockerfile
from vllm_tools.spec.devices import RELEASE

pytestmark = pytest.mark.cpu


def without_step(step, tmp_path):
    """Dockerfile.cpu, less each RUN of that step."""
    run = rf"^RUN .*dst=/step  /step/{step}\n"
    text, count = re.subn(run, "", dockerfile("cpu").read_text(), flags=re.MULTILINE)
    assert count
    (tmp_path / "Dockerfile").write_text(text)
    return f"--file={tmp_path / 'Dockerfile'}"


@pytest.mark.parametrize(
    ("step", "options", "fault"),
    [
        ("install extras", ["--extra", "ray"], "is planned and not installed"),
        pytest.param("add", ["--with", "six"], "six is planned and not installed", marks=pytest.mark.slow),
        pytest.param("install test", ["--target", "vllm-test"], "Debian's ffmpeg", marks=pytest.mark.slow),
    ],
)
def test_the_gate_names_what_a_removed_step_would_have_installed(
    step, options, fault, engine, hosts, containers, tmp_path
):
    tag = builds.new_tag(containers)
    command = builds.printed_command(*options, "--tag", tag, env=hosts.environment)
    done = builds.run_docker(engine, [*command, without_step(step, tmp_path)])
    assert "gate failed" in done.stderr
    assert fault in done.stderr
    assert engine.inspect_image(tag) is None


@pytest.mark.parametrize(
    ("device", "argument"),
    [("cpu", "SOURCES=auto"), ("cpu", "KERNELS=a/b"), ("cuda", "FLASHINFER_KERNELS=true")],
)
def test_a_wrong_argument_is_named_and_pulls_nothing(device, argument, engine, hosts):
    command = builds.printed_command("--device", device, env=hosts.environment | {"VLLM_IMAGES_LOCKS": ""})
    done = builds.run_docker(engine, [*command, f"--build-arg={argument}"])
    name, value = argument.split("=")
    assert f"error: unknown {name} '{value}'" in done.stderr
    assert set(re.findall(r"load metadata for (\S+)", done.stderr)) <= {
        f"docker.io/library/{hosts.environment.get('BASE_IMAGE', 'debian:trixie-slim')}"
    }


def test_a_vllm_wheel_for_another_device_is_a_fault(hosts, containers, tmp_path):
    make_wheel(tmp_path, "vllm", RELEASE, {"vllm/__init__.py": ""})
    options = ("--tag", builds.new_tag(containers), "--wheelhouse", tmp_path)
    message = fails(vllm_images("build", *options, env=hosts.environment))
    assert "the label says device cpu, and the image has cuda" in message
    assert "code: gate-failed" in message


def test_a_link_to_a_wheel_is_installed_and_root_can_be_the_user(hosts, client, containers, tmp_path):
    wheel = make_wheel(tmp_path / "elsewhere", "linked", "1", {"linked.py": ""})
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels" / wheel.name).symlink_to(wheel)
    options = ("--wheelhouse", tmp_path / "wheels", "--user", "root")
    image = builds.build(containers, *options, env=hosts.environment)
    source = "import json, linked, os; print(json.dumps([os.getuid(), os.environ['HOME']]))"
    assert builds.run_json(containers, image, source) == [0, "/root"]
    version = vllm_images("--version").stdout
    assert version == f"vllm-images {client.images.get(image).labels['vllm-images.version']}\n"
    assert version.split()[1] == builds.facts(containers, image)["vllm_images"]


@pytest.mark.parametrize(
    ("needs", "fault"),
    [
        (MISSING_LIBRARY, "libabsent.so.1"),
        pytest.param(NEWER_LIBSTDCXX, "GLIBCXX_3.4.99", marks=pytest.mark.slow),
    ],
)
def test_a_prebuilt_vllm_whose_libraries_do_not_resolve_fails_the_build(
    needs, fault, hosts, containers, tmp_path
):
    stand_in_vllm(tmp_path, needs=needs)
    options = ("--tag", builds.new_tag(containers), "--wheelhouse", tmp_path)
    message = fails(vllm_images("build", *options, env=hosts.environment))
    assert fault in message
    assert "code: gate-failed" in message
