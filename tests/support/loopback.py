"""A small web server on loopback that answers from a table and records what it was sent."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def answering(table, tls=None, rejected=None, port=0):
    """`table` maps a path to (status, headers, body); any other path is a 404. `tls` is an SSLContext.

    A request whose Authorization header is `rejected` gets a 401 on every path.
    """
    logins = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            logins.append(self.headers["Authorization"])
            status, headers, body = table.get(self.path, (404, {}, b""))
            if rejected and logins[-1] == rejected:
                status, headers, body = 401, {}, b""
            self.send_response(status)
            for name, value in {"Content-Length": str(len(body)), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            scheme = "https" if tls else "http"
            yield SimpleNamespace(url=f"{scheme}://127.0.0.1:{server.server_port}", logins=logins)
        finally:
            server.shutdown()
