"""A build's downloads and the command's own, against a server that misbehaves."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from support.wheels import make_wheel
from vllm_images import downloads
from vllm_tools.build import index, network
from vllm_tools.errors import ToolError

NAME = "thing-1-py3-none-any.whl"


@pytest.fixture
def wheel(tmp_path):
    return make_wheel(tmp_path / "source", "thing", "1", {"thing.py": "pass"}).read_bytes()


@pytest.fixture
def server(wheel, monkeypatch):
    """Meets each request with the next of `faults`, and then with the wheel. `pauses` holds the client's."""
    served = SimpleNamespace(faults=[], pauses=[])
    monkeypatch.setattr(index, "time", SimpleNamespace(sleep=served.pauses.append))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = served.faults.pop(0) if served.faults else None
            self.send_response(fault if isinstance(fault, int) else 200)
            if fault == 429:
                self.send_header("Retry-After", "7")
            if fault != "cut, with no length":
                self.send_header("Content-Length", str(len(wheel)))
            self.end_headers()
            self.wfile.write(wheel[:100] if isinstance(fault, str) else wheel)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        served.url = f"http://127.0.0.1:{running.server_port}/{NAME}"
        yield served
        running.shutdown()


@pytest.fixture(params=["build", "command"])
def download(request, tmp_path):
    def by_the_command(url):
        with httpx.Client(trust_env=False) as client:
            downloads.save(client, url, tmp_path / NAME)

    return by_the_command if request.param == "command" else lambda url: index.download(url, tmp_path, None)


@pytest.mark.parametrize("fault", ["cut", "cut, with no length", 408, 429, 500, 503])
def test_a_passing_fault_is_retried_after_a_pause(server, download, wheel, tmp_path, fault):
    server.faults += [fault, fault]
    download(server.url)
    assert (tmp_path / NAME).read_bytes() == wheel
    assert server.pauses == ([7, 7] if fault == 429 else [1, 2])


@pytest.mark.parametrize(
    ("fault", "code", "pauses"),
    [
        ("cut", "unreachable", 3),
        ("cut, with no length", "hash-mismatch", 3),
        (503, "unreachable", 3),
        (401, "refused", 0),
        (404, "file-missing", 0),
    ],
)
def test_a_lasting_fault_leaves_no_file(server, download, tmp_path, fault, code, pauses):
    server.faults += [fault] * 9
    with pytest.raises(ToolError) as failure:
        download(server.url)
    assert (failure.value.code, len(server.pauses)) == (code, pauses)
    assert not (tmp_path / NAME).exists()


@pytest.mark.parametrize("kind", ["sha256", "md5"])
def test_the_hash_that_an_index_offers_is_checked(server, download, wheel, tmp_path, kind):
    def link(content):
        page = f'<a href="{NAME}#{kind}={hashlib.new(kind, content).hexdigest()}">'
        return index.hashed_links(server.url, page)[NAME]

    with pytest.raises(ToolError, match="the index has"):
        download(link(b"another file"))
    assert not (tmp_path / NAME).exists()
    download(link(wheel))
    assert (tmp_path / NAME).read_bytes() == wheel


def test_an_offline_folder_gives_only_what_its_manifest_lists(server, wheel, tmp_path, monkeypatch):
    folder = tmp_path / "source"
    stray = make_wheel(folder, "thing", "2")
    manifest = {"files": {f"wheels/{NAME}": hashlib.sha256(wheel).hexdigest()}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    for module in (index, network):
        monkeypatch.setattr(module, "OFFLINE_WHEELS", folder)
    assert list(index.list_files("", "thing")) == [NAME]
    (folder / NAME).write_bytes(stray.read_bytes())
    with pytest.raises(ToolError, match="hash mismatch"):
        index.download(server.url, tmp_path / "out", None)
