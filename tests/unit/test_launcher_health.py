"""The health check finds the server's command line and follows it to stand-in servers."""

import contextlib
import http.server
import socketserver
import ssl
import subprocess
import sys
import threading

import pytest

from support.self_signed import write_certificate
from vllm_tools.image.start import health
from vllm_tools.image.start.arguments import Options


@contextlib.contextmanager
def serving(status=200, uds=None, tls=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status if self.path == "/health" else 404)
            self.end_headers()

    kind = socketserver.UnixStreamServer if uds else socketserver.TCPServer
    with kind(uds or ("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Options(uds=uds) if uds else Options(port=str(server.server_address[1]))
        finally:
            server.shutdown()


@pytest.mark.parametrize(("status", "healthy"), [(200, True), (503, False)])
def test_status_decides(status, healthy):
    with serving(status) as options:
        assert health.probe(options)[0] is healthy
    assert "does not answer" in health.probe(options)[1]


def test_unix_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(uds="vllm.sock") as options:
        assert health.probe(options)[0]
    assert not health.probe(options)[0]


def test_tls(tmp_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(write_certificate(tmp_path))
    with serving(tls=context) as options:
        assert not health.probe(options)[0]
        options["ssl-certfile"] = "server.pem"
        assert health.probe(options)[0]
        context.verify_mode = ssl.CERT_REQUIRED
        assert not health.probe(options)[0]
        options["ssl-cert-reqs"] = "2"
        assert health.probe(options)[0]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/opt/venv/bin/python /opt/venv/bin/vllm serve m --port 1", ["m", "--port", "1"]),
        ("python3 -m vllm.entrypoints.openai.api_server --port 1", ["--port", "1"]),
        ("python /opt/venv/bin/vllm bench serve --port 1", None),
        ("python -m cProfile -m vllm.entrypoints.launchers.api_server.entry m", ["m"]),
        ("/usr/bin/qemu-aarch64 /opt/venv/bin/python python /opt/venv/bin/vllm serve m", ["m"]),
        ("grep vllm serve", None),
    ],
)
def test_server_command_lines(command, expected):
    assert health.server_arguments(command.split()) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_config_file_is_read_from_the_servers_folder(tmp_path):
    (tmp_path / "vllm").write_text("print(flush=True); input()")
    (tmp_path / "c.yaml").write_text("port: 9123")
    command = [sys.executable, "vllm", "serve", "--config", "c.yaml"]
    proc = tmp_path / "proc"
    proc.mkdir()
    (proc / "self").symlink_to("/proc/self")
    assert health.find_server(proc) is None
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        (proc / "7").symlink_to(f"/proc/{server.pid}")
        options = health.find_server(proc)
        server.communicate(b"\n")
    assert options["port"] == "9123"
