"""Downloads the few files that uv is not asked for: vLLM's sdist, and wheels that have no hash or no index."""

import base64
import hashlib
import io
import netrc
import os
import shutil
import sys
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Callable, Mapping
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import DefragResult, parse_qs, unquote, urldefrag, urljoin, urlsplit

from vllm_tools.advice import network_error
from vllm_tools.build.network import OFFLINE_WHEELS, offline_files
from vllm_tools.errors import ToolError

ATTEMPTS = 4
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0
T = TypeVar("T")


class Transient(Exception):
    """A failure that another attempt may not meet. `error` is raised if the last one does."""

    def __init__(self, error: ToolError, retry_after: str = "") -> None:
        self.error = error
        self.pause = float(retry_after) if retry_after.isdecimal() else 0.0


def failure(
    error: ToolError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Exception:
    """What to raise for a failed request. `status` is None when no complete answer came."""
    passing = error.code != "untrusted-certificate" and (
        status is None or status in (408, 429) or status >= 500
    )
    return Transient(error, (headers or {}).get("Retry-After", "")) if passing else error


def retrying(attempt: Callable[[], T]) -> T:
    pause = FIRST_PAUSE
    for _ in range(ATTEMPTS - 1):
        try:
            return attempt()
        except Transient as transient:
            time.sleep(min(max(pause, transient.pause), LONGEST_PAUSE))
            pause *= 2
    try:
        return attempt()
    except Transient as transient:
        raise transient.error from None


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


def hashed_links(page_url: str, html: str) -> dict[str, str]:
    """As `links`, but each URL keeps the hash that the index offers."""
    return {file_name(link.url): "#".join(filter(None, link)) for link in anchors(page_url, html)}


def damage(path: Path, url: str, expected: str | None = None) -> ToolError | None:
    """What is wrong with a downloaded file, by the lock's hash, the one in its URL, and its own structure."""
    name = file_name(url)
    offered = parse_qs(urlsplit(url).fragment)
    wanted = [("the lock", "sha256", expected)] if expected else []
    wanted += [
        ("the index", kind, offered[kind][0]) for kind in hashlib.algorithms_guaranteed & offered.keys()
    ]
    for source, kind, digest in wanted:
        with path.open("rb") as file:
            if (actual := hashlib.file_digest(file, kind).hexdigest()) != digest.lower():
                cause = f"hash mismatch for {name}: {source} has {digest}, the file has {actual}"
                return network_error(cause, "hash-mismatch")
    if not wanted and name.endswith(".whl") and not zipfile.is_zipfile(path):
        return network_error(f"{name} arrived incomplete, or is not a wheel", "hash-mismatch")
    return None


def list_files(index_url: str, project: str) -> dict[str, str]:
    if OFFLINE_WHEELS.is_dir():
        return {
            name: f"{(OFFLINE_WHEELS / name).as_uri()}#sha256={digest}"
            for name, digest in offline_files().items()
        }
    page = io.BytesIO()
    final_url = retrying(lambda: _get(f"{index_url.rstrip('/')}/{project}/", page))
    return hashed_links(final_url, page.getvalue().decode(errors="replace"))


def find_file(index_url: str, project: str, filename: str) -> str:
    files = list_files(index_url, project)
    if filename not in files:
        place = "the offline folder" if OFFLINE_WHEELS.is_dir() else index_url
        raise network_error(f"{place} does not have {filename}", "file-missing")
    return files[filename]


def download(url: str, folder: Path, expected: str | None) -> Path:
    """A bad file fails the step, so that no builder caches it."""
    target = folder / file_name(url)
    folder.mkdir(parents=True, exist_ok=True)
    source = find_file("", "", target.name) if OFFLINE_WHEELS.is_dir() else url

    def attempt() -> None:
        with target.open("wb") as file:
            _get(source, file)
        if error := damage(target, source, expected):
            raise Transient(error)

    print(f"Downloading {target.name}", flush=True)
    try:
        retrying(attempt)
    except ToolError:
        target.unlink()
        raise
    return target


def _get(url: str, into: BinaryIO) -> str:
    url = urldefrag(url).url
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
            # urllib takes a cut connection for the end of the file.
            if missing := getattr(response, "length", None):
                raise ConnectionError(f"the connection was cut with {missing} bytes to go")
            return str(response.url)
    except (OSError, HTTPException) as error:
        explained = network_error(f"could not download {url}: {error}")
        if isinstance(error, urllib.error.HTTPError):
            with error:
                raise failure(explained, error.code, error.headers) from error  # type: ignore[arg-type]
        raise failure(explained) from error
