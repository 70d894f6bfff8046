"""`fetch`, and builds from its folder with no network and no cache, on the tiny lock."""

import json
import shutil
import subprocess

import pytest

from support import builds
from support.command import command_line, fails, succeeds, vllm_images
from support.index import serve_index
from support.self_signed import write_certificate
from vllm_images.network import host_network
from vllm_tools.spec.devices import RELEASE

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

EVERY_FILE = r"""
find / -xdev \( -path /etc/hosts -o -path /etc/hostname -o -path /etc/resolv.conf \) -prune -o \
    \( -type f -exec sha256sum {} + -o -true \) -printf '%p %y %m %U:%G %l\n' | sort
"""


@pytest.fixture(scope="module")
def folder(hosts, tmp_path_factory):
    path = tmp_path_factory.mktemp("offline folder")
    succeeds(vllm_images("fetch", path, env=hosts.environment))
    yield path
    shutil.rmtree(path)


def build_offline(folder, tag):
    return command_line("build", "--sources", "auto", "--offline", folder, "--no-cache", "--tag", tag)


def test_two_builds_at_once_with_no_cache_give_the_same_files(folder, hosts, containers):
    asked = sum(len(server.requests) for server in hosts.servers.values())
    tags = [builds.new_tag(containers) for _ in range(2)]
    runs = [subprocess.Popen(build_offline(folder, tag), stderr=subprocess.PIPE, text=True) for tag in tags]
    for run in runs:
        said = run.communicate()[1]
        assert run.returncode == 0, said
    assert sum(len(server.requests) for server in hosts.servers.values()) == asked
    assert "--network=none" in builds.printed_command("--sources", "auto", "--offline", folder)
    # BuildKit may merge two equal builds that run together, so the comparison is with a third.
    tags.append(builds.new_tag(containers))
    succeeds(subprocess.run(build_offline(folder, tags[2]), capture_output=True, text=True))
    first, *others = (
        set(containers.run(tag, ["-c", EVERY_FILE], entrypoint=["sh"], user="0").stdout.splitlines())
        for tag in tags
    )
    assert sum(line.endswith(".pyc") for line in first) > 500
    assert [sorted(first ^ other) for other in others] == [[], []]


def test_a_damaged_file_is_named_and_fetch_resumes_it(folder, hosts, containers):
    (wheel,) = folder.glob("wheels/torchvision-*")
    whole = wheel.read_bytes()
    wheel.write_bytes(whole[:100])
    options = ("--sources", "auto", "--offline", folder, "--tag", builds.new_tag(containers))
    assert f"wheels/{wheel.name}" in fails(vllm_images("build", *options))

    before = json.loads((folder / "manifest.json").read_text())
    wheel.rename(f"{wheel}.part")  # as an interrupted download leaves it
    hosts.servers["torch"].requests.clear()
    succeeds(vllm_images("fetch", folder, env=hosts.environment))
    downloads = [request for request in hosts.servers["torch"].requests if request.path.endswith(".whl")]
    assert [request.headers["Range"] for request in downloads] == ["bytes=100-"]
    assert json.loads((folder / "manifest.json").read_text()) == before


def test_a_private_pypi_with_a_login_serves_the_whole_build(folder, hosts, engine, containers, tmp_path):
    server = write_certificate(tmp_path)
    system = host_network().ca_file
    (tmp_path / "trusted.pem").write_text((system.read_text() if system else "") + server.read_text())
    password = "p%40ss-9c1d"
    tag = builds.new_tag(containers)
    with serve_index(folder / "wheels", tls=(server, server), auth=("builder", "p@ss-9c1d")) as index:
        private = {
            "PYPI_INDEX": index.replace("://", f"://builder:{password}@"),
            "SSL_CERT_FILE": str(tmp_path / "trusted.pem"),
        }
        said = succeeds(vllm_images("build", "--verbose", "--tag", tag, env=hosts.environment | private))
        fetched = {
            request.path.split("-")[0] for request in index.requests if request.headers.get("Authorization")
        }
    assert {"/uv", "/vllm", "/packaging"} <= fetched
    assert "ss-9c1d" not in said + engine.run("history", "--no-trunc", tag).stdout + str(
        engine.inspect_image(tag)
    )
    found = containers.run(
        tag, ["-rl", "ss-9c1d", "/etc", "/opt", "/root", "/tmp", "/var"], entrypoint=["grep"], user="0"
    )
    assert (found.code, found.output) == (1, "")


def test_a_file_that_is_not_in_the_manifest_is_not_used(folder, containers, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / f"wheels/vllm-{RELEASE}+cpu-cp313-cp313-manylinux_2_39_x86_64.whl").write_text(
        "a better fit, and no wheel"
    )
    image = builds.build(containers, "--sources", "auto", "--offline", copy)
    assert builds.installed(containers, image)["vllm"] == f"{RELEASE}+cpu"


def test_a_folder_without_an_optional_debian_package_builds_and_says_so(folder, client, containers, tmp_path):
    """The first release fetched none of the optional ones."""
    copy = shutil.copytree(folder, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["debian_packages"].remove("jq")
    (copy / "manifest.json").write_text(json.dumps(manifest, indent=1))
    tag = builds.new_tag(containers)
    said = succeeds(vllm_images("build", "--sources", "auto", "--offline", copy, "--tag", tag))
    assert client.images.get(tag).labels["vllm-images.debian-left-out"] == "jq"
    assert "Missing: jq, which the offline folder lacks" in said
    assert containers.run(tag, ["sh", "-c", "command -v jq"]).code
