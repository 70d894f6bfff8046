"""The private engine's life, on throwaway ones, and the base that mmdebstrap makes."""

import os
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.containers import wait_for
from support.engines import throwaway_engine, throwaway_folder
from vllm_images import base, network, paths
from vllm_images.engine import attach
from vllm_images.private_engine import PrivateEngine

pytestmark = pytest.mark.cpu  # Nothing here depends on the device, so once is enough.


@pytest.fixture(scope="module")
def host():
    return network.host_network()


def base_in(engine, host):
    return base.local_base(host, engine=engine).removeprefix("docker-image://")


def host_network_state():
    forwarding = Path("/proc/sys/net/ipv4/ip_forward").read_text()
    return sorted(os.listdir("/sys/class/net")), forwarding, Path("/proc/net/route").read_text()


def sleeper(engine, image):
    """Start a container, and return its process's folder in /proc."""
    name = engine.run("run", "--detach", "--init", "--network=none", image, "sleep", "600").stdout.strip()
    return Path("/proc", engine.run("inspect", "--format={{.State.Pid}}", name).stdout.strip())


def kill(private, *daemons):
    for daemon in daemons:
        os.kill(int((private.runtime / f"{daemon}.pid").read_text()), signal.SIGKILL)
    wait_for(lambda: not private.running(), 10, "the engine to die")


def test_an_engine_starts_once_recovers_from_kills_and_leaves_nothing(engine, host):
    before = host_network_state()
    with throwaway_folder("a long name with spaces " * 5) as folder:
        private = PrivateEngine(folder)
        with ThreadPoolExecutor() as pool:
            assert sorted(pool.map(PrivateEngine.start, [private, PrivateEngine(folder)])) == [False, True]
        own = attach(private)
        image = base_in(own, host)
        assert host_network_state() == before
        assert own.run("compose", "version").stdout.startswith("Docker Compose version")

        process = sleeper(own, image)
        kill(private, "dockerd")
        assert private.start()
        wait_for(lambda: not process.exists(), 20, "the killed engine's container to be stopped")

        process = sleeper(own, image)
        kill(private, "dockerd", "containerd")
        assert private.stop()
        wait_for(lambda: not process.exists(), 20, "the container to end with its engine")

        assert not private.stop()
        assert not private.runtime.exists()
        assert folder.name.rpartition(" ")[2] not in Path("/proc/self/mounts").read_text()
    assert engine.run("version").returncode == 0


@pytest.mark.parametrize("containerd_store", [False, True], ids=["overlay2", "containerd store"])
def test_the_base_replaces_a_stage_and_holds_nothing_of_the_host(host, tmp_path, containerd_store):
    (tmp_path / "Dockerfile").write_text(
        "FROM scratch AS base\nFROM base AS run\nRUN cp /etc/debian_version /version\n"
        "FROM scratch\nCOPY --from=run /version /\n"
    )
    with throwaway_engine(containerd_store) as own:
        assert ("io.containerd.snapshotter" in str(own.info["DriverStatus"])) == containerd_store
        context = f"--build-context=base={base.local_base(host, engine=own)}"
        own.run("buildx", "build", "--network=host", context, f"--output={tmp_path}/out", str(tmp_path))
        assert own.run("buildx", "inspect").stdout.count("GC Policy") == 1
    assert (tmp_path / "out/version").read_text().startswith("13.")

    with (
        tarfile.open(paths.state_dir() / "base/slim.tar") as archive,
        tarfile.open(fileobj=archive.extractfile("layer.tar")) as layer,
    ):
        files = {entry.name.removeprefix(".") for entry in layer if not entry.isdir()}
    assert "/usr/share/doc/apt/copyright" in files
    unwanted = ("/etc/resolv.conf", "/etc/hostname", "/etc/apt/auth.conf", "/etc/apt/apt.conf.d/99", "/dev/")
    unwanted += ("/etc/ssl/", "/usr/local/share/ca-certificates/", "/usr/share/man/", "/tmp/")
    assert [name for name in files if name.startswith(unwanted) or name.endswith("InRelease")] == []


@pytest.mark.slow
def test_the_base_is_reproducible(host, monkeypatch):
    with throwaway_engine() as own, throwaway_folder("two words ") as state, monkeypatch.context() as patch:
        patch.setenv("VLLM_IMAGES_STATE", str(state))
        assert base.local_base(host, engine=own) == base.local_base(host, refresh=True, engine=own)
