"""The one downloader, for builds and for the command: it retries and resumes, and keeps only intact files."""

import base64
import hashlib
import shutil
import ssl
import sys
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from html.parser import HTMLParser
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import TypeVar
from urllib.parse import parse_qs, urldefrag, urljoin, urlsplit

from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.network_failures import network_error
from vllm_tools.spec.requirements import Pin
from vllm_tools.spec.wheels import file_name, pip_wheel, sha256, usable_files

ATTEMPTS = 4
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0
T = TypeVar("T")


class _Transient(Exception):
    """A failure that another attempt may not meet. `error` is raised if the last one does."""

    def __init__(self, error: ToolError, retry_after: str = "") -> None:
        self.error = error
        self.pause = float(retry_after) if retry_after.isdecimal() else 0.0


def _retrying(attempt: Callable[[], T]) -> T:
    pause = FIRST_PAUSE
    for _ in range(ATTEMPTS - 1):
        try:
            return attempt()
        except _Transient as transient:
            time.sleep(min(max(pause, transient.pause), LONGEST_PAUSE))
            pause *= 2
    try:
        return attempt()
    except _Transient as transient:
        raise transient.error from None


class _Login(urllib.request.BaseHandler):
    """Gives each request, and each redirect, only the login of its own host."""

    def __init__(self, logins: Mapping[str, tuple[str, str]]) -> None:
        self.logins = logins

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if login := self.logins.get(urlsplit(request.full_url).hostname or ""):
            token = base64.b64encode(":".join(login).encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        return request

    https_request = http_request


def links(page_url: str, html: str) -> dict[str, str]:
    """File name to URL, for one project page of a simple index. Each URL keeps the hash that the index offers."""
    found = {}

    class Anchors(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            if tag == "a" and (href := dict(attrs).get("href")):
                found[file_name(href)] = urljoin(page_url, href)

    Anchors().feed(html)
    return found


def offered_hashes(url: str) -> dict[str, str]:
    fragment = parse_qs(urlsplit(url).fragment)
    return {kind: fragment[kind][0].lower() for kind in hashlib.algorithms_guaranteed & fragment.keys()}


def _damage(path: Path, url: str) -> ToolError | None:
    """What is wrong with a downloaded file, by the hash in its URL, or else by its own structure."""
    name, offered = file_name(url), offered_hashes(url)
    for kind, digest in offered.items():
        with path.open("rb") as file:
            if (actual := hashlib.file_digest(file, kind).hexdigest()) != digest:
                cause = f"hash mismatch for {name}: it should have {digest}, and it has {actual}"
                return network_error(cause, "hash-mismatch")
    if not offered and name.endswith(".whl") and not zipfile.is_zipfile(path):
        return network_error(f"{name} arrived incomplete, or is not a wheel", "hash-mismatch")
    return None


@dataclass(frozen=True)
class Downloader:
    pypi: str | None = None
    """A mirror of PyPI. None stands for pip's default."""
    ca_file: Path | None = None
    logins: Mapping[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    offline: Mapping[str, str] | None = None
    """The URL of each file of an offline folder, by its name. With it, no server is asked."""

    @cached_property
    def index(self) -> str:
        if self.pypi:
            return self.pypi.rstrip("/")
        sys.path += pip_wheel()
        from pip._internal.models.index import PyPI

        return PyPI.simple_url

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        proxies = urllib.request.getproxies()
        for_all = dict.fromkeys(("http", "https"), proxies["all"]) if "all" in proxies else {}
        return urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca_file)),
            urllib.request.ProxyHandler(for_all | proxies),
            _Login(self.logins),
        )

    @contextmanager
    def _open(self, url: str, headers: Mapping[str, str]) -> Iterator[HTTPResponse]:
        url = urldefrag(url).url
        request = urllib.request.Request(url, headers={"User-Agent": "vllm-images", **headers})
        try:
            with self._opener.open(request, timeout=300) as response:
                yield response
                # urllib takes a cut connection for the end of the file.
                if missing := getattr(response, "length", None):
                    raise ConnectionError(f"the connection was cut with {missing} bytes to go")
        except (OSError, HTTPException) as error:
            explained = network_error(f"could not download {url}: {error}")
            if isinstance(error, urllib.error.HTTPError):
                error.close()
                if error.code in (408, 416, 429) or error.code >= 500:
                    raise _Transient(explained, error.headers.get("Retry-After", "")) from error
            elif explained.code == "unreachable":
                raise _Transient(explained) from error
            raise explained from error

    def files(self, project: str, index: str = "") -> Mapping[str, str]:
        """The URL of each of the project's files, by its name."""

        def attempt() -> dict[str, str]:
            with self._open(f"{index or self.index}/{project}/", {"Accept": "text/html"}) as page:
                return links(page.url, page.read().decode(errors="replace"))

        return _retrying(attempt) if self.offline is None else self.offline

    def save(self, url: str, folder: Path) -> Path:
        """`url` may end with the hash that the file must have. What has arrived so far is kept in NAME.part."""
        target = folder / file_name(url)
        part = target.with_name(f"{target.name}.part")
        folder.mkdir(parents=True, exist_ok=True)

        def attempt() -> None:
            have = part.stat().st_size if part.exists() else 0
            try:
                with self._open(url, {"Range": f"bytes={have}-"} if have else {}) as response:
                    resumed = response.status == HTTPStatus.PARTIAL_CONTENT
                    with part.open("ab" if resumed else "wb") as file:
                        shutil.copyfileobj(response, file, 1 << 20)
            except _Transient as transient:
                # The part is the whole file already, or longer.
                if getattr(transient.__cause__, "code", 0) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    raise
            if error := _damage(part, url):
                part.unlink()
                raise _Transient(error)

        _retrying(attempt)
        return part.replace(target)

    def candidates(self, pin: Pin, arch: str) -> list[str]:
        """The URLs of the pin's files that the image can use: wheels from the best fit down, then the sdist."""
        if pin.origin == "url" and self.offline is None:
            return [pin.url]
        files = self.files(pin.name, pin.url if pin.origin == "index" else "")
        names = usable_files(files, pin.name, pin.version, arch)
        return [files[name] for name in names if not (pin.sdist_only and name.endswith(".whl"))]

    def get(self, pin: Pin, arch: str, folder: Path) -> tuple[Path, Pin]:
        """The best file that has one of the pin's hashes, if it has any, and the pin with that file's hash alone."""
        urls = self.candidates(pin, arch)
        for url in urls:
            offered = offered_hashes(url).get("sha256")
            if offered and pin.hashes and offered not in pin.hashes:
                continue
            path = self.save(url, folder)
            if (digest := offered or sha256(path)) in pin.hashes or not pin.hashes:
                return path, Pin(pin.name, pin.version, (digest,))
            path.unlink()
        place = (pin.url or self.index) if self.offline is None else "the offline folder"
        if urls:
            cause = f"hash mismatch for {pin.name} {pin.version}: no file at {place} has a hash that the lock names"
            raise network_error(cause, "hash-mismatch")
        raise network_error(f"{place} has no file of {pin.name} {pin.version} for {arch}", "file-missing")
