"""A machine like a user's: a current Docker with a bridge and the containerd store, Podman, and no root.

It is Debian sid in namespaces of its own. Its resolver answers only for the mirrors and the model hub, so
nothing on it can reach a registry, and the slim base that this project makes stands in for Debian's.
"""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from support.command import succeeds
from support.containers import wait_for
from support.user_host.machine import MIRROR, MIRROR_ADDRESS, RESOLVER_LOG, booted, child_of
from support.user_host.tree import sid_tree, slim_base
from vllm_images import debian, paths
from vllm_images.network import host_network

HOME = "/home/user"
CHECKOUT = f"{HOME}/vllm-images"
GB = 10**9
IMAGE_STORE, DOCKER_ROOT = "/var/lib/containerd", "/var/lib/docker"
BASE = "debian:trixie-slim"
HUB_SETTING = re.compile(r"HF_ENDPOINT|HF_HUB_DISABLE_XET|HF_HUB_\w+_TIMEOUT")
CA = "/etc/ssl/certs/ca-certificates.crt"


class UserHost:
    """Runs commands there as the user, in the user's checkout."""

    def __init__(self, pid, environment):
        self.pid = pid
        self.environment = environment

    def run(self, *words, env=None, root=False, stdin=subprocess.DEVNULL, timeout=1800):
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            with self._process(words, env, root, stdin=stdin, stdout=out, stderr=err) as process:
                process.wait(timeout)
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(words, process.returncode, out.read(), err.read())

    def output(self, *words, **options):
        done = self.run(*words, **options)
        succeeds(done)
        return done.stdout.strip()

    @contextmanager
    def started(self, *words, env=None):
        """A command that runs until it is interrupted, which happens at the end of the block if not before."""
        with tempfile.NamedTemporaryFile("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            with self._process(words, env, False, **streams) as process:
                yield Job(process, Path(log.name))

    @contextmanager
    def _process(self, words, env, root, **streams):
        variables = [f"{name}={value}" for name, value in (self.environment | (env or {})).items()]
        user = [] if root else ["setpriv", "--reuid=user", "--regid=user", "--init-groups"]
        command = ["nsenter", f"--target={self.pid}", "--all", "setsid", *user]
        command += ["env", "--default-signal", f"--chdir={CHECKOUT}", *variables, *map(str, words)]
        process = subprocess.Popen(command, env={"PATH": debian.SYSTEM_PATH}, umask=0o022, **streams)
        try:
            yield process
        finally:
            _interrupt(process)

    def path(self, name):
        """Where this process finds one of the host's files."""
        return Path(f"/proc/{self.pid}/root{name}")

    def upload(self, folder, name):
        """Copy a folder into the user's home, and return its path there."""
        shutil.copytree(folder, self.path(f"{HOME}/{name}"), dirs_exist_ok=True)
        self.output("chown", "-R", "user:", f"{HOME}/{name}", root=True)
        return f"{HOME}/{name}"

    @contextmanager
    def network(self):
        """Sockets that this thread opens in the block are the host's, and stay so."""
        with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{self.pid}/ns/net") as theirs:
            _enter(theirs)
            try:
                yield
            finally:
                _enter(ours)

    def request(self, method, url, **options):
        with self.network():
            return httpx.request(method, url, trust_env=False, timeout=120, **options)

    @contextmanager
    def on_the_lan(self, port):
        """Make a server on the host's loopback a machine of its network. Gives its new name and port."""
        with self.started("socat", f"TCP-LISTEN:{port},bind={MIRROR_ADDRESS},fork", f"TCP:127.0.0.1:{port}"):
            wait_for(
                lambda: self.output("ss", "-Hltn", f"src {MIRROR_ADDRESS}:{port}"), 30, "socat to listen"
            )
            yield f"{MIRROR}:{port}"

    @contextmanager
    def refusing_nothing(self):
        """Fail if the block looks up a name, such as a registry's, that is neither a mirror nor the model hub."""
        before = len(self.refused_names())
        yield
        refused = self.refused_names()[before:]
        assert not refused, f"looked up {refused}"

    def lookups(self):
        return re.findall(r" query\[\w+] (\S+) ", self.path(RESOLVER_LOG).read_text())

    def refused_names(self):
        return re.findall(r" config (\S+) is NXDOMAIN", self.path(RESOLVER_LOG).read_text())

    def used_by_docker(self):
        return sum(shutil.disk_usage(self.path(folder)).used for folder in (IMAGE_STORE, DOCKER_ROOT))

    @contextmanager
    def only_free(self, folder, free):
        """Fill one of the host's disks. They are sparse files, so this takes none of this machine's space."""
        length = shutil.disk_usage(self.path(folder)).free - free
        self.output("fallocate", f"--length={length}", f"{folder}/filler", root=True)
        try:
            yield
        finally:
            self.output("rm", f"{folder}/filler", root=True)

    def load_base(self, program):
        """Give `docker` or `podman` the base, as if it had been pulled earlier."""
        archive, tag = slim_base(host_network())
        with archive.open("rb") as stream:
            self.output(program, "load", stdin=stream)
        self.output(program, "tag", tag, f"docker.io/library/{BASE}")
        self.output(program, "rmi", tag)


class Job:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    @property
    def said(self):
        return self.log.read_text(errors="replace")

    def wait_to_say(self, text, timeout=120):
        with suppress(AssertionError):
            wait_for(lambda: text in self.said or self.process.poll() is not None, timeout, text)
        assert text in self.said, self.said

    def interrupt(self):
        """Press Ctrl-C, and return the exit status."""
        return _interrupt(self.process)


def _interrupt(process):
    for how in (signal.SIGINT, signal.SIGKILL):
        if process.poll() is None:
            # nsenter passes no signal on. Its child leads the command's process group.
            with suppress(OSError, ValueError):
                os.killpg(child_of(process.pid), how)
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
    return process.returncode


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


def _environment(network):
    """A login's variables, and those that this site's mirrors need."""
    login = {
        "HOME": HOME,
        "USER": "user",
        "LANG": "C.UTF-8",
        "PATH": f"{CHECKOUT}/.venv/bin:{debian.SYSTEM_PATH}",
        "XDG_RUNTIME_DIR": "/run/user/1000",
        "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
    }
    hub = {name: value for name, value in os.environ.items() if HUB_SETTING.fullmatch(name)}
    return (
        login | hub | {"PIP_CERT": CA} | ({"PIP_INDEX_URL": network.pypi_index} if network.pypi_index else {})
    )


def _check_out(host):
    """The project's files as they are now, committed or not, and nothing that git ignores."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=paths.CONTEXT, text=True).split("\0"):
        if (paths.CONTEXT / name).is_file():
            copy = host.path(f"{CHECKOUT}/{name}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(paths.CONTEXT / name, copy)


@contextmanager
def user_host():
    """A new host, on which the user has a checkout and the base image, and has done nothing else."""
    network = host_network()
    if not debian.usable() or network.proxy_variables:
        pytest.skip("the user's host needs root on a Debian machine that reaches its mirrors with no proxy")
    with booted(sid_tree(network), network) as pid:
        host = UserHost(pid, _environment(network))
        _check_out(host)
        host.path(f"{HOME}/.netrc").write_text(network.netrc)
        host.output("chown", "-R", "user:", HOME, root=True)
        try:
            wait_for(lambda: host.run("docker", "info").returncode == 0, 120, "the host's Docker")
        except AssertionError as error:
            error.add_note(host.run("tail", "/var/log/containerd.log", "/var/log/dockerd.log").stdout)
            raise
        host.load_base("docker")
        yield host
