"""A private engine that runs arm64 programs through Debian's QEMU, with no change to the host's settings.

Since Linux 6.7 a user namespace can have its own binfmt_misc. The emulator is registered there, so only the processes
in that namespace see it. Run as a program, this module is the part that works inside.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support import builds, fetched
from support.command import succeeds, vllm_images
from vllm_images import base, debian, engine, paths
from vllm_images.network import host_network
from vllm_images.private_engine import PrivateEngine
from vllm_tools.spec.platform import SUITE

PLATFORM = "linux/arm64"
BASE = f"{base.REPOSITORY}:emulated"
# Graviton2's core. QEMU's default one has pointer authentication, which is slow to emulate.
CPU = "neoverse-n1"
BINFMT = Path("/proc/sys/fs/binfmt_misc")


class _Rootless(PrivateEngine):
    """In a user namespace the engine may not limit devices, or mount /sys on the host's network."""

    def _configure(self):
        super()._configure()
        file = self._configs["dockerd"]
        file.write_text(json.dumps(json.loads(file.read_text()) | {"rootless": True}))


def _kept():
    """Delete this folder to get a newer emulator and base."""
    return paths.state_dir() / "emulated"


def _register(network):
    tree = _kept() / "qemu"
    if not tree.exists():
        debian.unpack(network, {SUITE: ["qemu-user"]}, tree)
    # The rule has the flag F: the kernel opens the emulator now, so no container needs a copy.
    rule = (tree / "usr/share/qemu/binfmt.d/qemu-aarch64.conf").read_text()
    (BINFMT / "register").write_text(rule.replace(":/usr/", f":{tree}/usr/"))


def _start_inside(folder):
    network, archive = host_network(), _kept() / "slim.tar"
    with debian.locked(_kept()):
        _register(network)
        private = _Rootless(folder)
        private.start()
        tag = base.archived_tag(archive) or base._make(network, archive, "arm64")
    started = engine.attach(private)
    started.run("load", f"--input={archive}")
    dockerfile = f"FROM {tag}\nENV QEMU_CPU={CPU}\n"
    started.run("buildx", "build", f"--platform={PLATFORM}", f"--tag={BASE}", "-", input=dockerfile)


def _connect(pid, ports, pid_file):
    """Give the namespace a way out, and these ports of the host's loopback. A resolver may listen there too."""
    pasta = fetched.from_debian("passt").with_name("pasta")
    outwards = (f"--tcp-ns={','.join(map(str, ports))}", "--udp-ns=53", "--no-map-gw")
    options = ("--tcp-ports=none", "--udp-ports=none", "--config-net", "--ipv4-only", "--no-netns-quit")
    subprocess.run([pasta, *outwards, *options, "--runas=0", "-q", f"--pid={pid_file}", str(pid)], check=True)


@contextmanager
def started(folder, ports):
    """An `Engine` that has BASE. The namespaces last until `PrivateEngine(folder).stop()`."""
    # The shell waits for its user IDs, which are the host's own, and which only a process outside can give it.
    script = f'echo; read -r _; mount -t binfmt_misc none {BINFMT} || exit 77; exec "$@"'
    # dockerd visits each container's network, and could not return from there to one that is the host's.
    unshare = ["unshare", "--user", "--mount", "--net"]
    command = [*unshare, "sh", "-c", script, "sh", sys.executable, "-m", __name__, folder]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with ExitStack() as cleanup:
        with subprocess.Popen(command, env=environment, text=True, **pipes) as inside:
            assert inside.stdout.readline(), inside.stderr.read()
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{inside.pid}/{name}").write_text("0 0 65536")
            _connect(inside.pid, ports, pid_file := folder / "pasta.pid")
            cleanup.callback(os.kill, int(pid_file.read_text()), signal.SIGTERM)
            said = inside.communicate("\n")
        if inside.returncode == 77:
            pytest.skip("a user namespace has its own binfmt_misc only from Linux 6.7")
        succeeds(subprocess.CompletedProcess(command, inside.returncode, *said))
        yield engine.attach(PrivateEngine(folder))


def build(engine, *options, env):
    """Run `vllm-images build`. An emulated step can take ten times as long as a native one."""
    variables = env | {"BASE_IMAGE": BASE}
    return vllm_images(
        "build", f"--platform={PLATFORM}", *options, env=variables, engine=engine, timeout=None
    )


def plain_build(engine, *changes, options=(), env=None):
    """Run the `docker buildx build` line for these options, with `changes` added."""
    variables = (env or {"SOURCES": "upstream"}) | {"BASE_IMAGE": BASE}
    command = builds.printed_command(f"--platform={PLATFORM}", *options, env=variables)
    return builds.run_docker(engine, [*command, *changes], timeout=None)


if __name__ == "__main__":
    _start_inside(Path(sys.argv[1]))
