"""What a Debian host's own apt knows: its release, mirrors, logins and connection settings. Read only."""

import platform
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

ETC = Path("/etc/apt")
# How to connect, and nothing that would switch a signature check off or run one of the host's hooks.
_INHERITED = re.compile(r"Acquire::(https?::|Check-Valid-Until |Check-Date |ForceIPv[46] )", re.IGNORECASE)


def codename() -> str | None:
    """The host's Debian release, such as "bookworm". None on any other system."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    return (
        release.get("VERSION_CODENAME") if release.get("ID") == "debian" and shutil.which("apt-get") else None
    )


def mirrors() -> tuple[str | None, str | None]:
    """The main and the security archive in the host's sources."""
    if not (suite := codename()):
        return None, None
    sources = _sources()

    def first(*suffixes: str) -> str | None:
        for suffix in suffixes:
            for release, uri in sources:
                if release in (suite + suffix, "stable" + suffix) and (url := _http_url(uri)):
                    return url
        return None

    # Other vendors name their suites after Debian's too, but have no -updates.
    return first("-updates", ""), first("-security")


def logins() -> dict[str, tuple[str, str]]:
    """The entries of auth.conf by host name. Unlike netrc, its machines may have a scheme, port and path."""
    found = {}
    for file in (ETC / "auth.conf", *sorted(ETC.glob("auth.conf.d/*.conf"))):
        with suppress(OSError, ValueError):
            entries = re.findall(
                r"^\s*machine\s+(\S+)\s+login\s+(\S+)\s+password\s+(\S+)", file.read_text(), re.M
            )
            for machine, user, password in entries:
                if host := urlsplit(machine if "://" in machine else f"//{machine}").hostname:
                    found[host] = (user, password)
    return found


def connection_settings() -> list[str]:
    """Lines for an apt.conf. A proxy among them may hold a password."""
    return [line for line in _output("apt-config", "dump", "--no-empty") if _INHERITED.match(line)]


def _sources() -> list[tuple[str, str]]:
    # Hiding the package lists from apt saves the second that it takes to load them.
    lines = _output(
        *("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)"),
        *("-oDir::State::status=/dev/null", "-oDir::State::lists=/nonexistent"),
        *("-oDir::Cache::pkgcache=", "-oDir::Cache::srcpkgcache=", "Component: main"),
    )
    return [(release, uri) for release, _, uri in (line.partition(" ") for line in lines)]


def _http_url(uri: str) -> str | None:
    """Debian's cloud images name a file that lists the mirrors."""
    candidates = [uri]
    if uri.startswith("mirror+file:"):
        with suppress(OSError):
            lines = Path(urlsplit(uri).path).read_text().splitlines()
            candidates = [line.partition("\t")[0].strip() for line in lines]
    return next((url for url in candidates if url.startswith(("http://", "https://"))), None)


def _output(*command: str) -> list[str]:
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
