"""The host has the traits that the other tests rely on, and leaves nothing behind."""

import json
import subprocess
from pathlib import Path

import pytest

from support.loopback import answering
from support.user_host import BASE, user_host
from vllm_images import paths


def test_the_user_is_not_root_and_the_engine_is_current(host):
    assert host.output("id", "--user") == "1000"
    info = json.loads(host.output("docker", "info", "--format={{json .}}"))
    assert int(info["ServerVersion"].partition(".")[0]) >= 28
    assert ["driver-type", "io.containerd.snapshotter.v1"] in info["DriverStatus"]


def test_a_container_is_on_a_bridge_and_the_base_is_bare(host):
    run = ["docker", "run", "--rm", "--pull=never", BASE]
    assert host.output(*run, "hostname", "--all-ip-addresses").startswith("172.17.")
    assert host.run(*run, "test", "-e", "/etc/ssl").returncode == 1
    assert (
        host.output(*run, "find", "/var/cache/apt", "/var/lib/apt/lists", "-type", "f", "-size", "+0") == ""
    )


def test_a_lookup_of_another_name_is_refused_and_noticed(host):
    with pytest.raises(AssertionError, match=r"registry\.test"), host.refusing_nothing():
        assert host.run("docker", "pull", "registry.test/image").returncode == 1


def test_a_server_on_this_machines_loopback_is_not_the_hosts(host):
    with answering({"/": (200, {}, b"")}) as ours, host.network(), answering({"/": (200, {}, b"")}) as theirs:
        assert host.run("curl", theirs.url).returncode == 0
        assert host.run("curl", ours.url).returncode != 0


def traces():
    def lines(*command):
        return subprocess.check_output(command, text=True).splitlines()

    return {
        "addresses": lines("cat", "/proc/net/route", "/proc/net/if_inet6"),
        "disks": sorted(Path("/sys/block").glob("loop*/loop")),
        "groups": lines("find", "/sys/fs/cgroup", "-name", "vllm-images-run-*"),
        "folders": sorted(paths.state_dir().glob("user-host/run-*")),
    }


@pytest.mark.slow
def test_a_failure_leaves_nothing_of_a_host_with_a_running_container(host):
    before = traces()
    with pytest.raises(ZeroDivisionError), user_host() as doomed:
        doomed.output("docker", "run", "--detach", "--pull=never", "--publish=8000:8000", BASE, "sleep", "1h")
        during = traces()
        raise ZeroDivisionError
    assert [kind for kind in before if during[kind] != before[kind]] == ["disks", "groups", "folders"]
    assert not Path(f"/proc/{doomed.pid}").exists()
    assert traces() == before
