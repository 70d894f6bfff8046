"""Downloads the few files that uv is not asked for: vLLM's sdist, and wheels that have no hash or no index."""

import base64
import hashlib
import io
import netrc
import os
import shutil
import ssl
import sys
import time
import urllib.error
import urllib.request
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO
from urllib.parse import DefragResult, unquote, urldefrag, urljoin, urlsplit

from vllm_tools.build.network import OFFLINE_WHEELS
from vllm_tools.errors import ToolError

ATTEMPTS = 3


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_name(url: str) -> str:
    return Path(unquote(urlsplit(url).path)).name


def pip_wheel() -> str:
    """Debian's copy of pip, which runs straight from its wheel."""
    return str(next(Path("/usr/share/python-wheels").glob("pip-*.whl")))


def pypi_index() -> str:
    if chosen := os.environ.get("PYPI_INDEX"):
        return chosen
    sys.path.append(pip_wheel())
    from pip._internal.models.index import PyPI

    return PyPI.simple_url


def anchors(page_url: str, html: str) -> list[DefragResult]:
    """Each link of a page, as an absolute URL and its fragment."""
    found = []

    class Anchors(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            if tag == "a" and (href := dict(attrs).get("href")):
                found.append(urldefrag(urljoin(page_url, href)))

    Anchors().feed(html)
    return found


def links(page_url: str, html: str) -> dict[str, str]:
    """File name to URL, for one project page of a simple index."""
    return {file_name(url): url for url, _ in anchors(page_url, html)}


def list_files(index_url: str, project: str) -> dict[str, str]:
    if OFFLINE_WHEELS.is_dir():
        return {path.name: path.as_uri() for path in OFFLINE_WHEELS.iterdir()}

    page = io.BytesIO()
    final_url = _get(f"{index_url.rstrip('/')}/{project}/", page)
    return links(final_url, page.getvalue().decode())


def find_file(index_url: str, project: str, filename: str) -> str:
    files = list_files(index_url, project)
    if filename not in files:
        place = "the offline folder" if OFFLINE_WHEELS.is_dir() else index_url
        raise ToolError(
            f"{place} does not have {filename}", "add that file there, or use a source that has it"
        )
    return files[filename]


def download(url: str, folder: Path, expected: str | None) -> Path:
    target = folder / file_name(url)
    folder.mkdir(parents=True, exist_ok=True)
    if OFFLINE_WHEELS.is_dir():
        url = find_file("", "", target.name)
    print(f"Downloading {target.name}", flush=True)
    with target.open("wb") as file:
        _get(url, file)
    if expected and (actual := sha256(target)) != expected:
        raise ToolError(
            f"hash mismatch for {target.name}: the lock has {expected}, the file has {actual}",
            "the copy at the source is damaged or was replaced: repair it, or use another mirror",
        )
    return target


def _get(url: str, into: BinaryIO, attempts: int = ATTEMPTS) -> str:
    request = urllib.request.Request(
        url, headers={"Accept": "text/html, */*;q=0.1", "User-Agent": "vllm-images"}
    )
    if (path := os.environ.get("NETRC")) and (
        login := netrc.netrc(path).authenticators(urlsplit(url).hostname or "")
    ):
        token = base64.b64encode(f"{login[0]}:{login[2]}".encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            into.seek(0)
            into.truncate()
            shutil.copyfileobj(response, into, 1 << 20)
            return str(response.url)
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, ssl.SSLCertVerificationError):
            raise ToolError(
                f"the certificate of {url} is not trusted: {reason.verify_message}",
                "set SSL_CERT_FILE to your CA's file (with plain docker build: --secret id=ca,src=FILE)",
            ) from error
        refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
        if attempts > 1 and not refused:
            time.sleep(1)
            return _get(url, into, attempts - 1)
        raise ToolError(
            f"could not download {url}: {error}",
            "check the mirror, its credentials and the proxy (docs/network.md)",
        ) from error
