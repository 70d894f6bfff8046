"""Starts and ends the user's host: its namespaces, control groups, uplink and resolver."""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from pip._internal.models.index import PyPI

from vllm_images import debian

# slirp4netns gives the host this address, and forwards the second one to this machine's resolver.
ADDRESS, UPSTREAM_RESOLVER = "10.0.2.100", "10.0.2.3"
# Where containers find the tests' own servers. Rootless Podman's containers take the host's address as their own.
MIRROR, MIRROR_ADDRESS = "mirror.test", "10.0.3.1"
RESOLVER_LOG = "/var/log/dnsmasq.log"


def allowed_domains(network):
    """The package mirrors and the model hub. The resolver refuses every other name."""
    urls = [network.index_url, network.debian_mirror, network.debian_security_mirror]
    urls.append(os.environ.get("HF_ENDPOINT"))
    names = {urlsplit(url).hostname for url in urls if url}
    return sorted(names | {PyPI.file_storage_domain, "huggingface.co", "hf.co"})


def _files(network):
    resolver = [
        *("no-resolv", "no-hosts", "log-queries", f"log-facility={RESOLVER_LOG}", "user=root", "local=/#/"),
        *(f"server=/{domain}/{UPSTREAM_RESOLVER}" for domain in allowed_domains(network)),
        f"host-record={MIRROR},{MIRROR_ADDRESS}",
        f"listen-address={ADDRESS}",
        "bind-interfaces",
    ]
    files = {
        "etc/dnsmasq.conf": "\n".join(resolver),
        "etc/resolv.conf": f"nameserver {ADDRESS}",
        "etc/hosts": "127.0.0.1 localhost workstation",
        "etc/docker/daemon.json": json.dumps({"features": {"containerd-snapshotter": True}}),
        # The host has no systemd.
        "etc/containers/containers.conf": '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "file"',
    }
    if network.ca_file:
        files["etc/ssl/certs/ca-certificates.crt"] = network.ca_file.read_text()
    return files


@contextmanager
def _control_groups(name):
    """A new group in each hierarchy, so that the engines' groups are made inside ours and go with it."""
    mounted = subprocess.run(
        ["findmnt", "--json", "--list", "--types=cgroup,cgroup2"], capture_output=True, check=True
    )
    ours = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = []
    try:
        for mount in json.loads(mounted.stdout)["filesystems"]:
            options = set(mount["options"].split(","))
            # On cgroup v2 our own group holds processes, so it has no controllers to hand down.
            within = next((path for names, path in ours.items() if set(names.split(",")) <= options), "/")
            group = Path(mount["target"] + within, name)
            group.mkdir()
            groups.append(group)
            if "cpuset" in options:
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (group / setting).write_text((group.parent / setting).read_text())
        yield groups
    finally:
        for group in groups:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)


@contextmanager
def _uplink(tree, pid):
    """Outgoing connections with no change to this machine's network, and no way to its loopback."""
    (loader,) = tree.glob("usr/lib/*/ld-linux*")
    command = [loader, "--library-path", loader.parent, tree / "usr/bin/slirp4netns"]
    command += ["--configure", "--mtu=65520", "--disable-host-loopback", "--exit-fd=0", "--ready-fd=1"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, str(pid), "tap0"], start_new_session=True, **pipes) as slirp:
        assert slirp.stdout.read(1), slirp.stderr.read().decode()
        yield


@contextmanager
def booted(tree, network):
    """The process ID of the running host's PID 1. Its engine may still be starting."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="run-", dir=tree.parent)))
        for name, text in _files(network).items():
            (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "files" / name).write_text(text + "\n")
        groups = stack.enter_context(_control_groups(f"vllm-images-{folder.name}"))
        namespaces = ["--mount", "--pid", "--net", "--ipc", "--uts", "--cgroup", "--kill-child"]
        boot = ["unshare", *namespaces, "bash", Path(__file__).with_name("boot.sh")]
        boot += [tree, folder, MIRROR_ADDRESS]
        # The shell waits until it has been moved, since a new cgroup namespace starts at the current group.
        init = subprocess.Popen(
            ["sh", "-c", 'read -r _ && exec "$@"', "sh", *boot],
            env={"PATH": debian.SYSTEM_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=1,
            text=True,
            umask=0o022,
            start_new_session=True,
        )
        stack.enter_context(init)
        for group in groups:
            (group / "cgroup.procs").write_text(str(init.pid))
        init.stdin.write("\n")
        said = []
        for line in init.stdout:
            if line == "waiting for the network\n":
                break
            said.append(line)
        else:
            raise RuntimeError(f"The user's host did not start:\n{''.join(said)}")
        pid = child_of(init.pid)
        stack.enter_context(_uplink(tree, pid))
        init.stdin.write("\n")
        yield pid


def child_of(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
