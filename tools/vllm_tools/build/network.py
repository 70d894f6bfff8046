"""Turns a build's secrets and arguments into the variables that uv, pip and urllib read."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from vllm_tools.errors import ToolError

SECRETS = Path("/run/secrets")
SYSTEM_CA = Path("/etc/ssl/certs/ca-certificates.crt")
OFFLINE_WHEELS = Path("/offline/wheels")


def public_url(argument: str, url: str) -> str:
    """Build arguments are kept in an image's history, so a URL in one must hold no credentials."""
    if "@" in urlsplit(url).netloc:
        raise ToolError(
            f"{argument} holds credentials, which would be stored in the image's history",
            "take them out of the URL and pass them as a netrc file: --secret id=netrc,src=FILE",
        )
    return url.rstrip("/")


def configure() -> None:
    # uv leaves lock files in its temporary folder, and none of them belongs in a layer.
    scratch = os.environ["TMPDIR"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch)
    if (SECRETS / "ca").is_file():
        bundle = Path(scratch, "ca.pem")
        bundle.write_bytes(SYSTEM_CA.read_bytes() + b"\n" + (SECRETS / "ca").read_bytes())
        os.environ.update(SSL_CERT_FILE=str(bundle), PIP_CERT=str(bundle))
    if (SECRETS / "netrc").is_file():
        os.environ["NETRC"] = str(SECRETS / "netrc")
    if index := public_url("PYPI_INDEX", os.environ.get("PYPI_INDEX", "")):
        os.environ.update(UV_DEFAULT_INDEX=index, PIP_INDEX_URL=index)
    if OFFLINE_WHEELS.is_dir():
        folder = str(OFFLINE_WHEELS)
        os.environ.update(UV_OFFLINE="1", UV_FIND_LINKS=folder, PIP_NO_INDEX="1", PIP_FIND_LINKS=folder)
    os.environ.update(UV_PYTHON_DOWNLOADS="never", UV_NO_INSTALLER_METADATA="1", UV_NO_CACHE="1")
    os.environ.setdefault("UV_HTTP_TIMEOUT", "300")
