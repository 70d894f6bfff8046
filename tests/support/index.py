"""A package index (PEP 503) and file server on loopback."""

import base64
import hashlib
import html
import re
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class IndexUrl(str):
    """The index's URL. `root` is the server's own, and `requests` grows as it is asked."""

    root: str
    requests: list[Request]


@contextmanager
def serve_index(folder, hashes=True, prefix="/simple", tls=None, auth=None, moved=None, port=0):
    """List the wheels and sdists under `folder` at `prefix`, and serve each file at its relative path.

    `tls` is a server SSLContext or (certificate file, key file). `auth` is (user, password).
    `moved` maps the start of a path to the server that such requests are redirected to.
    """
    server = _Server(("127.0.0.1", port), _Handler)
    server.folder, server.prefix = Path(folder).resolve(), prefix.rstrip("/")
    server.hashes, server.auth, server.requests = hashes, auth, []
    server.moved = moved or {}
    if tls:
        server.socket = _context(tls).wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    root = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
    url = IndexUrl(root + server.prefix)
    url.root, url.requests = root, server.requests
    thread = threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def _context(tls):
    if isinstance(tls, ssl.SSLContext):
        return tls
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*tls)
    return context


def _project(path):
    name = path.name.split("-")[0] if path.suffix == ".whl" else path.name.rpartition("-")[0]
    return canonicalize_name(name)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        try:
            super().handle()
        except (ConnectionError, ssl.SSLError):
            self.close_connection = True  # Clients hang up early, and refuse certificates, on purpose.

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(Request(self.command, path, dict(self.headers)))
        file = (server.folder / path.lstrip("/")).resolve()
        if server.auth and self.headers["Authorization"] != self._credentials():
            self._start(401, 0, {"WWW-Authenticate": 'Basic realm="index"'})
        elif file.is_relative_to(server.folder) and file.is_file():
            self._send_file(file)
        elif roots := [root for start, root in server.moved.items() if path.startswith(start)]:
            self._start(302, 0, {"Location": roots[0] + self.path})
        elif f"{path}/".startswith(f"{server.prefix}/") and (
            links := self._links(path.removeprefix(server.prefix).strip("/"))
        ):
            page = f"<!DOCTYPE html><html><body>\n{links}</body></html>\n".encode()
            if self._start(200, len(page), {"Content-Type": "text/html; charset=utf-8"}):
                self.wfile.write(page)
        else:
            self._start(404, 0, {})

    do_HEAD = do_GET

    def _credentials(self):
        return "Basic " + base64.b64encode(":".join(self.server.auth).encode()).decode()

    def _links(self, project):
        server = self.server
        files = sorted([*server.folder.rglob("*.whl"), *server.folder.rglob("*.tar.gz")])
        if project:
            links = {file.name: self._href(file) for file in files if _project(file) == project}
        else:
            links = {_project(file): f"{server.prefix}/{_project(file)}/" for file in files}
        return "".join(f'<a href="{href}">{html.escape(text)}</a>\n' for text, href in links.items())

    def _href(self, file):
        href = "/" + quote(file.relative_to(self.server.folder).as_posix())
        if not self.server.hashes:
            return href
        with file.open("rb") as stream:
            return f"{href}#sha256={hashlib.file_digest(stream, 'sha256').hexdigest()}"

    def _send_file(self, file):
        size = file.stat().st_size
        status, start, end = 200, 0, size
        headers = {"Accept-Ranges": "bytes", "Content-Type": "application/octet-stream"}
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)|bytes=-(\d+)", self.headers.get("Range", "")):
            first, last, tail = match.groups()
            start = max(size - int(tail), 0) if tail else int(first)
            end = min(int(last) + 1, size) if last else size
            if start >= end:
                self._start(416, 0, {"Content-Range": f"bytes */{size}"})
                return
            status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{size}"
        if self._start(status, end - start, headers):
            with file.open("rb") as stream:
                self.connection.sendfile(stream, start, end - start)

    def _start(self, status, length, headers):
        """Send the headers, and say whether a body should follow."""
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()
        return self.command == "GET" and length > 0
