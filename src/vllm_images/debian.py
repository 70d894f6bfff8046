"""Debian's packages, signature-checked and unpacked into a folder. Nothing is installed on the host."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from vllm_images import host_apt, ui
from vllm_images.credentials import redact
from vllm_images.network import PROXY_VARIABLES, Network
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.network_failures import network_error
from vllm_tools.spec.platform import SUITE

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def usable() -> bool:
    """Whether this is root on a Debian whose C library runs Debian 13's Docker."""
    return os.geteuid() == 0 and host_apt.codename() in ("bookworm", SUITE)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs of the command out of a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            ui.say(f"Waiting for another vllm-images that is working in {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def sources(network: Network, suite: str) -> str:
    """A release with its updates and security fixes, in the form that Debian's own container image has."""
    if not network.debian_mirror:
        raise ToolError("The host's apt sources name no Debian mirror.", "Set DEBIAN_MIRROR to one.")
    if not network.debian_security_mirror:
        raise ToolError(
            f"The host's apt sources name no mirror of Debian's security archive, so {suite} would lack its fixes.",
            "Set DEBIAN_SECURITY_MIRROR to one.",
        )
    archives = [
        (network.debian_mirror, f"{suite} {suite}-updates"),
        (network.debian_security_mirror, f"{suite}-security"),
    ]
    return "\n".join(
        f"Types: deb\nURIs: {url}\nSuites: {suites}\nComponents: main\nSigned-By: {KEYRING}\n"
        for url, suites in archives
    )


def apt_settings(network: Network, scratch: Path) -> str:
    """apt.conf text for reaching the mirrors. It refers to a file of logins, written into `scratch`."""
    logins = network.logins
    with (scratch / "auth.conf").open("w") as auth:
        for url in map(urlsplit, filter(None, (network.debian_mirror, network.debian_security_mirror))):
            if login := logins.get(url.hostname or ""):
                # Without the scheme, apt uses a login for HTTPS only.
                auth.write(f"machine {url.scheme}://{url.netloc} login {login[0]} password {login[1]}\n")
    lines = [
        *host_apt.connection_settings(),
        f'Dir::Etc::netrc "{auth.name}";',
        'Acquire::Languages "none";',
        'APT::Update::Error-Mode "any";',
        # apt's own user cannot enter the state folder.
        'APT::Sandbox::User "root";',
    ]
    if network.ca_file:
        lines.append(f'Acquire::https::CaInfo "{network.ca_file}";')
    return "\n".join(lines) + "\n"


def run(command: Sequence[str | Path], cwd: Path, **variables: str) -> None:
    """Run one of Debian's tools, with nothing from the user's environment but the proxy."""
    proxies = {name.lower(): os.environ[name] for name in PROXY_VARIABLES if name in os.environ}
    done = subprocess.run(
        command,
        cwd=cwd,
        env={"PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", **proxies, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        umask=0o022,
    )
    if done.returncode:
        lines = redact(done.stdout).splitlines()
        reason = "\n  ".join([line for line in lines if line.startswith("E: ")][:3] or lines[-5:])
        raise network_error(f"{Path(command[0]).name} failed:\n  {reason}")


def unpack(
    network: Network, packages: Mapping[str, Sequence[str]], target: Path, *, dependencies: bool = False
) -> None:
    """Make `target`, atomically, from each suite's packages. `dependencies` adds those the host lacks."""
    with scratch_folder(target.parent) as scratch:
        for number, (suite, names) in enumerate(packages.items()):
            for package in _download(network, suite, names, scratch / str(number), dependencies):
                run(["dpkg-deb", "--extract", package, scratch / "tree"], scratch)
        (scratch / "tree").rename(target)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A folder for its owner's eyes only. The caller holds the lock, so any other is a killed run's."""
    for stale in parent.glob("scratch-*"):
        shutil.rmtree(stale)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent) as scratch:
        yield Path(scratch)


def _download(
    network: Network, suite: str, names: Sequence[str], root: Path, dependencies: bool
) -> list[Path]:
    archives = root / "var/cache/apt/archives"
    for folder in (archives / "partial", root / "var/lib/apt/lists/partial", root / "etc/apt/sources.list.d"):
        folder.mkdir(parents=True)
    (root / "etc/apt/sources.list.d/debian.sources").write_text(sources(network, suite))
    # With its own Dir, apt reads none of the host's sources or hooks. It only looks at what is installed.
    (root / "apt.conf").write_text(
        f'Dir "{root}";\nDir::State::status "/var/lib/dpkg/status";\nDebug::NoLocking "true";\n'
        + apt_settings(network, root)
    )
    fetch = ["install", "--download-only", "--reinstall", "--no-install-recommends", "--yes"]
    for action in (["update"], [*(fetch if dependencies else ["download"]), *names]):
        run(["apt-get", *action], archives, APT_CONFIG=str(root / "apt.conf"))
    return sorted(archives.glob("*.deb"))
