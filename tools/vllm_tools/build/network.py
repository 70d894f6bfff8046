"""Turns a build's secrets and arguments into the variables that uv, pip and urllib read."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path

from vllm_tools.errors import ToolError

SECRETS = Path("/run/secrets")
SYSTEM_CA = Path("/etc/ssl/certs/ca-certificates.crt")
OFFLINE_WHEELS = Path("/offline/wheels")


def offline_files() -> dict[str, str]:
    """The name and hash of each wheel in the offline folder's manifest. No other file in the folder is used."""
    try:
        listed = json.loads(OFFLINE_WHEELS.with_name("manifest.json").read_bytes())["files"]
    except (OSError, ValueError, LookupError) as error:
        raise ToolError(
            "the offline folder's manifest.json is missing or damaged",
            "copy the folder again, or run `vllm-images fetch` on it",
            code="bad-offline-folder",
        ) from error
    return {Path(name).name: digest for name, digest in listed.items() if name.startswith("wheels/")}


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
    if index := os.environ.get("PYPI_INDEX", "").rstrip("/"):
        os.environ.update(UV_DEFAULT_INDEX=index, PIP_INDEX_URL=index)
    if OFFLINE_WHEELS.is_dir():
        folder = tempfile.mkdtemp(dir=scratch)
        for name in offline_files():
            Path(folder, name).symlink_to(OFFLINE_WHEELS / name)
        os.environ.update(UV_OFFLINE="1", UV_FIND_LINKS=folder, PIP_NO_INDEX="1", PIP_FIND_LINKS=folder)
    os.environ.update(UV_PYTHON_DOWNLOADS="never", UV_NO_INSTALLER_METADATA="1", UV_NO_CACHE="1")
    os.environ.setdefault("UV_HTTP_TIMEOUT", "300")
