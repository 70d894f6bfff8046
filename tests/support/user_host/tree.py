"""What the user's host is made from: Debian sid, whose Docker and Podman are current, and the slim base."""

import hashlib
import shutil

from vllm_images import base, debian, paths, ui

PACKAGES = (
    *("containerd", "docker-buildx", "docker-cli", "docker-compose", "docker.io"),
    *("crun", "passt", "podman", "uidmap"),
    # What a developer's machine has.
    *("ca-certificates", "curl", "git", "make", "python3-venv"),
    # The host's own services, and the tests' proxy.
    *("dnsmasq-base", "iproute2", "iptables", "mount", "nftables", "passwd", "slirp4netns", "socat", "tini"),
    "tinyproxy-bin",
    # In place of systemd, which Docker would otherwise bring.
    "systemd-standalone-sysusers",
)


def sid_tree(network):
    """Make the tree once for each list of packages. Delete the folder to get newer ones."""
    folder = paths.state_dir() / "user-host"
    tree = folder / f"sid-{hashlib.sha256(repr(PACKAGES).encode()).hexdigest()[:12]}"
    with debian.locked(folder):
        if not tree.exists():
            for outdated in folder.glob("sid-*"):
                shutil.rmtree(outdated)
            _make(network, tree)
    return tree


def slim_base(network):
    """The archive and tag of a base like the one that the command makes for root. No engine is needed.

    It is kept apart from the command's, which an earlier version may have made.
    """
    archive = paths.state_dir() / "user-host" / "slim.tar"
    with debian.locked(archive.parent):
        return archive, base.archived_tag(archive) or base._make(network, archive)


def _make(network, tree):
    variables = base._mmdebstrap(network)
    with ui.step("Making a Debian sid host"), debian.scratch_folder(tree.parent) as scratch:
        (scratch / "apt.conf").write_text(debian.apt_settings(network, scratch))
        (scratch / "sid.list").write_text(
            f"deb [signed-by={debian.KEYRING}] {network.debian_mirror} sid main\n"
        )
        command = [
            "mmdebstrap",
            "--mode=root",
            "--variant=apt",
            f"--include={','.join(PACKAGES)}",
            "--aptopt=apt.conf",
            "--dpkgopt=force-unsafe-io",
            *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
            # With nothing of this machine mounted inside, the scratch folder is always safe to delete.
            "--skip=chroot/mount",
            '--customize-hook=rm "$1"/etc/apt/apt.conf.d/99mmdebstrap',
            *("sid", "root", "sid.list"),
        ]
        debian.run(command, scratch, TMPDIR=str(scratch), **variables)
        (scratch / "root").rename(tree)
