"""Turns a build's secrets and offline folder into a downloader, and into variables for uv and the Hub's client."""

import atexit
import json
import netrc
import os
import shutil
import tempfile
from pathlib import Path

from vllm_tools.common.download import Downloader
from vllm_tools.spec.errors import ToolError

SECRETS = Path("/run/secrets")
SYSTEM_CA = Path("/etc/ssl/certs/ca-certificates.crt")
OFFLINE_WHEELS = Path("/offline/wheels")


def offline_files() -> dict[str, str]:
    """The URL of each wheel in the offline folder's manifest. No other file in the folder is used."""
    try:
        listed = json.loads(OFFLINE_WHEELS.with_name("manifest.json").read_bytes())["files"]
    except (OSError, ValueError, LookupError) as error:
        raise ToolError(
            "the offline folder's manifest.json is missing or damaged",
            "copy the folder again, or run `vllm-images fetch` on it",
            code="bad-offline-folder",
        ) from error
    hashes = {Path(name).name: digest for name, digest in listed.items() if name.startswith("wheels/")}
    return {name: f"{(OFFLINE_WHEELS / name).as_uri()}#sha256={digest}" for name, digest in hashes.items()}


def configure(index: str = "") -> Downloader:
    # uv leaves lock files in its temporary folder, and none of them belongs in a layer.
    scratch = os.environ["TMPDIR"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch)
    bundle, logins = None, {}
    if (SECRETS / "ca").is_file():
        bundle = Path(scratch, "ca.pem")
        bundle.write_bytes(SYSTEM_CA.read_bytes() + b"\n" + (SECRETS / "ca").read_bytes())
        os.environ["SSL_CERT_FILE"] = str(bundle)
    if (SECRETS / "netrc").is_file():
        os.environ["NETRC"] = str(SECRETS / "netrc")
        hosts = netrc.netrc(os.environ["NETRC"]).hosts
        logins = {host: (user, password) for host, (user, _, password) in hosts.items()}
    if index:
        os.environ["UV_DEFAULT_INDEX"] = index
    if offline := OFFLINE_WHEELS.is_dir():
        os.environ.update(UV_OFFLINE="1", UV_FIND_LINKS=str(OFFLINE_WHEELS))
    os.environ.update(UV_PYTHON_DOWNLOADS="never", UV_NO_INSTALLER_METADATA="1", UV_NO_CACHE="1")
    os.environ.setdefault("UV_HTTP_TIMEOUT", "300")
    return Downloader(index, bundle, logins, offline_files() if offline else None)
