"""The real Dockerfile.cpu, built from stand-ins of the upstream wheels and a tiny lock.

The stand-in triton is not triton-cpu: it shows that a wheel of that name survives, not that Triton runs.
"""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from support import builds
from support.command import command_line, fails, succeeds, vllm_images
from support.containers import free_port
from support.index import serve_index
from support.self_signed import write_certificate
from support.stand_ins import RELEASE, TRITON_FILES, stand_in_triton, upstream_hosts
from support.wheels import make_wheel
from vllm_images.build.request import dockerfile
from vllm_images.network import host_network
from vllm_tools.spec.wheels import sha256

pytestmark = pytest.mark.cpu

TRITON_ON_DISK = """
import json, pathlib, sysconfig
site = pathlib.Path(sysconfig.get_path("purelib"))
files = [path for path in site.glob("triton/**/*") if path.is_file() and path.suffix != ".pyc"]
print(json.dumps({str(path.relative_to(site)): path.read_text() for path in files}))
"""


@pytest.fixture(scope="module")
def wheelhouse(tmp_path_factory):
    return stand_in_triton(tmp_path_factory.mktemp("wheel house, with a comma")).parent


@pytest.fixture(scope="module")
def default_image(engine, hosts, module_containers):
    """What plain `docker build` gives: the hosts and the lock are named, and every choice is the Dockerfile's."""
    chosen = (
        "--target",
        *(f"--build-arg={name}=" for name in ["RELEASE", "SOURCES", "KERNELS", "CPU_ISA", "TRITON_CPU"]),
    )
    tag = builds.new_tag(module_containers)
    command = builds.printed_command("--tag", tag, env=hosts.environment)
    succeeds(builds.run_docker(engine, [word for word in command if not word.startswith(chosen)]))
    return tag


def test_plain_docker_build_gives_the_upstream_wheels(default_image, client, containers):
    labels = client.images.get(default_image).labels
    assert labels["org.opencontainers.image.version"] == RELEASE
    names = ("target", "sources", "cpu-isa", "triton-cpu")
    assert [labels[f"vllm-images.{name}"] for name in names] == ["vllm-openai", "upstream", "all", "yes"]
    versions = builds.installed(containers, default_image)
    special = {name for name, version in versions.items() if version.endswith("+cpu")}
    assert special == {"torch", "torchaudio", "torchcodec", "torchvision", "triton", "vllm"}
    assert containers.run(default_image, ["vllm", "--version"]).stdout == "stand-in vLLM\n"


def test_the_hashless_wheel_is_recorded_and_torchs_index_serves_only_torch(default_image, hosts, containers):
    lock = containers.run(default_image, ["/opt/vllm-images/lock/vllm.txt"], entrypoint=["cat"]).stdout
    assert sha256(next(hosts.folder.glob("vllm/*x86_64.whl"))) in lock
    asked = [request.path for request in hosts.servers["torch"].requests]
    assert asked
    assert all("/torch" in path for path in asked), asked


@pytest.mark.parametrize(
    "target", ["vllm-openai", "vllm-test", pytest.param("vllm-dev", marks=pytest.mark.slow)]
)
def test_the_stand_in_triton_is_intact(target, hosts, wheelhouse, containers):
    image = builds.build(containers, "--target", target, "--wheelhouse", wheelhouse, env=hosts.environment)
    assert builds.run_json(containers, image, TRITON_ON_DISK) == TRITON_FILES
    versions = builds.installed(containers, image)
    assert versions["triton"] == "3.8.1+cpu"
    assert ("iniconfig" in versions) == (target != "vllm-openai")


def test_without_stripping_the_generic_triton_wins_and_the_gate_stops_the_build(
    engine, hosts, wheelhouse, containers, tmp_path
):
    rule = """--drop 'triton; platform_machine == "x86_64"'"""
    assert rule in dockerfile("cpu").read_text()
    (tmp_path / "Dockerfile").write_text(dockerfile("cpu").read_text().replace(rule, ""))
    tag = builds.new_tag(containers)
    options = ("--target", "vllm-test", "--wheelhouse", wheelhouse, "--tag", tag)
    command = builds.printed_command(*options, env=hosts.environment)
    # A cached step prints nothing, and uv's report is read below.
    command += [f"--file={tmp_path / 'Dockerfile'}", "--no-cache-filter=test-packages"]
    done = builds.run_docker(engine, command)
    assert done.returncode != 0
    assert "- triton==3.8.1+cpu" in done.stderr
    assert "+ triton==3.8.0 " in done.stderr
    assert "triton-cpu was asked for and is not what is installed" in done.stderr
    assert engine.inspect_image(tag) is None


def test_openai_harmony_over_oss_harmony_is_caught(engine, hosts, default_image, tmp_path):
    download = ["download", "--no-deps", "--only-binary=:all:", "--dest", tmp_path, "openai-harmony"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True, capture_output=True)
    before = engine.inspect_image(default_image)["Id"]
    done = vllm_images("build", "--tag", default_image, "--wheelhouse", tmp_path, env=hosts.environment)
    message = fails(done)
    for name in ("gate", "openai-harmony", "oss-harmony", "openai_harmony/openai_harmony.abi3.so"):
        assert name in message
    assert engine.inspect_image(default_image)["Id"] == before


@pytest.mark.parametrize("host", ["TORCH_INDEX", "VLLM_INDEX", "PYPI_INDEX", "DEBIAN_MIRROR"])
def test_an_unreachable_mirror_is_named(host, engine, hosts, default_image):
    before = engine.inspect_image(default_image)["Id"]
    address = f"127.0.0.1:{free_port()}"
    message = fails(
        vllm_images("build", "--tag", default_image, env=hosts.environment | {host: f"http://{address}"})
    )
    assert address.partition(":")[2] in message
    assert "docs/network.md" in message
    assert engine.inspect_image(default_image)["Id"] == before


@pytest.mark.parametrize("pattern", ["torch/torchvision-*.whl", "github/**/*.whl"])
def test_a_replaced_file_is_a_hash_mismatch(pattern, hosts, containers, tmp_path):
    folder = shutil.copytree(hosts.folder, tmp_path / "hosts")
    wheel = next(folder.glob(pattern))
    name, version = wheel.name.split("-")[:2]
    make_wheel(tmp_path, name, version, {"other.py": ""}).replace(wheel)
    with upstream_hosts(folder) as damaged:
        environment = hosts.environment | damaged.environment
        message = fails(vllm_images("build", "--tag", builds.new_tag(containers), env=environment))
    assert "hash mismatch" in message.lower()
    assert name in message


def test_private_mirrors_need_their_ca_and_login_and_neither_is_kept(engine, hosts, containers, tmp_path):
    server = write_certificate(tmp_path)
    certificate = "".join(server.read_text().partition("-----BEGIN CERTIFICATE")[1:])
    trusted = tmp_path / "trusted.pem"
    system = host_network().ca_file
    trusted.write_text((system.read_text() if system else "") + certificate)
    password = "open-sesame-7f3a"
    tag = builds.new_tag(containers)
    with upstream_hosts(hosts.folder, tls=(server, server), auth=("builder", password)) as private:
        environment = hosts.environment | private.environment
        assert "code: untrusted-certificate" in fails(vllm_images("build", "--tag", tag, env=environment))
        environment["SSL_CERT_FILE"] = str(trusted)
        assert "401" in fails(vllm_images("build", "--tag", tag, env=environment))
        environment["TORCH_INDEX"] = environment["TORCH_INDEX"].replace("://", f"://builder:{password}@")
        said = succeeds(vllm_images("build", "--verbose", "--tag", tag, env=environment))
        printed = " ".join(builds.printed_command(env=environment))
    history = engine.run("history", "--no-trunc", tag).stdout
    assert password not in said + printed + history + str(engine.inspect_image(tag))
    folders = ["/etc", "/home", "/opt", "/root", "/run", "/tmp", "/usr/local", "/var"]
    secrets = ["-e", password, "-e", certificate.splitlines()[2]]
    found = containers.run(tag, ["-rlF", *secrets, *folders], entrypoint=["grep"], user="0")
    assert (found.code, found.output) == (1, "")


def test_a_bad_patch_and_unmet_requirements_stop_before_the_wheel(hosts, containers, tmp_path):
    tag = builds.new_tag(containers)
    patch = tmp_path / "my fix.patch"
    patch.write_text("--- a/vllm/envs.py\n+++ b/vllm/envs.py\n@@ -1 +1 @@\n-no such line\n+other\n")
    message = fails(vllm_images("build", "--tag", tag, "--patch", patch, env=hosts.environment))
    assert "my fix.patch does not apply" in message

    # The release's real requirements are far more than the tiny lock holds.
    patch.write_text("--- /dev/null\n+++ b/vllm/new.py\n@@ -0,0 +1 @@\n+pass\n")
    message = fails(vllm_images("build", "--tag", tag, "--patch", patch, env=hosts.environment))
    assert "transformers" in message
    assert f"vllm-images lock {RELEASE} --source" in message


def test_an_interrupted_build_keeps_the_last_image_and_resumes(
    engine, hosts, default_image, containers, tmp_path
):
    tag = builds.new_tag(containers)
    engine.run("tag", default_image, tag)
    # A package with a new name each time, so that its layer is in no cache.
    name = tag.replace("-", "_")
    make_wheel(tmp_path, name, "1", {f"{name}.py": ""})
    options = ("build", "--verbose", "--tag", tag, "--wheelhouse", tmp_path)
    environment = os.environ | hosts.environment
    with subprocess.Popen(command_line(*options), env=environment, stderr=subprocess.PIPE, text=True) as run:
        assert any(f"+ {tag}==1" in line for line in run.stderr)
        # On to a step after the wheel's own, and before the gate.
        assert any("[vllm-openai " in line and "COPY" in line for line in run.stderr)
        run.send_signal(signal.SIGTERM)
        # The steps' own lines begin with their number.
        assert not [line for line in run.stderr if line.startswith("Traceback")]
    assert run.returncode == 128 + signal.SIGTERM
    assert engine.inspect_image(tag)["Id"] == engine.inspect_image(default_image)["Id"]
    assert f"+ {tag}==1" not in succeeds(vllm_images(*options, env=hosts.environment))
    assert tag in builds.installed(containers, tag)


@pytest.mark.slow
def test_with_adds_a_package_under_the_pins_and_refuses_to_move_one(hosts, containers):
    image = builds.build(containers, "--with", "six>=1.16; python_version > '3'", env=hosts.environment)
    assert "six" in builds.installed(containers, image)
    message = fails(vllm_images("build", "--tag", image, "--with", "packaging==23.2", env=hosts.environment))
    assert all(words in message for words in ("packaging==23.2", "image file", "code: addition-refused"))


@pytest.mark.slow
def test_with_builds_an_sdist_and_takes_the_images_torch_and_vllm(hosts, containers, tmp_path):
    plugin = make_wheel(
        tmp_path, "plugin", "1", {"plugin.py": ""}, ["torch", "vllm", "triton", "docopt==0.6.2"]
    )
    with serve_index(tmp_path) as index:
        wanted = (f"plugin @ {index.root}/{plugin.name}", "iniconfig==2.0.0")
        options = ("--target=vllm-test", *(f"--with={each}" for each in wanted))
        versions = builds.installed(containers, builds.build(containers, *options, env=hosts.environment))
    assert (versions["plugin"], versions["docopt"], versions["iniconfig"]) == ("1", "0.6.2", "2.0.0")
    assert all(versions[name].endswith("+cpu") for name in ("torch", "vllm", "triton"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("requirement", "cause"),
    [("vllm[audio]", "the extra audio of vllm"), ("torch<2", "torch<2"), ("cupy-cuda13x[ctk]", "would add")],
)
def test_with_refuses_what_would_change_a_protected_package(requirement, cause, hosts, containers):
    options = ("--tag", builds.new_tag(containers), "--with", requirement)
    assert cause in fails(vllm_images("build", *options, env=hosts.environment))


@pytest.mark.slow
def test_the_bare_dockerfile_picks_its_defaults_for_pypi(engine, containers):
    tag = builds.new_tag(containers)
    command = builds.printed_command("--tag", tag, env=builds.with_local_base({}))
    chosen = tuple(f"--build-arg={name}=" for name in ("RELEASE", "KERNELS", "CPU_ISA", "TRITON_CPU"))
    succeeds(
        builds.run_docker(
            engine, [*(word for word in command if not word.startswith(chosen)), "--target=plan"]
        )
    )
    facts = json.loads(containers.run(tag, ["cat", "/plan/tools/image.json"]).stdout)
    assert (facts["release"], facts["triton_cpu"], len(facts["cpu_isa"])) == ("0.33.0", False, 3)
