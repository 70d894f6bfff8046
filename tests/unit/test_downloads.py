"""The downloader, against a server that misbehaves."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from support.index import serve_index
from support.wheels import make_wheel
from vllm_tools.common import network
from vllm_tools.common.download import Downloader, links
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Pin
from vllm_tools.spec.wheels import sha256

NAME = "thing-1-py3-none-any.whl"


@pytest.fixture
def wheel(tmp_path):
    return make_wheel(tmp_path / "source", "thing", "1", {"thing.py": "pass"}).read_bytes()


@pytest.fixture
def server(wheel, monkeypatch):
    """Meets each request with the next of `faults`, and then with the wheel. `pauses` holds the client's."""
    served = SimpleNamespace(faults=[], pauses=[])
    monkeypatch.setattr("vllm_tools.common.download.time", SimpleNamespace(sleep=served.pauses.append))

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


@pytest.fixture
def download(tmp_path):
    return lambda url: Downloader().save(url, tmp_path)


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
        return links(server.url, page)[NAME]

    with pytest.raises(ToolError, match="it should have"):
        download(link(b"another file"))
    assert not (tmp_path / NAME).exists()
    download(link(wheel))
    assert (tmp_path / NAME).read_bytes() == wheel


def test_an_offline_folder_gives_only_what_its_manifest_lists(server, wheel, tmp_path, monkeypatch):
    folder = tmp_path / "source"
    stray = make_wheel(folder, "thing", "2")
    manifest = {"files": {f"wheels/{NAME}": hashlib.sha256(wheel).hexdigest()}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    monkeypatch.setattr(network, "OFFLINE_WHEELS", folder)
    downloader = Downloader(offline=network.offline_files())
    with pytest.raises(ToolError, match="the offline folder has no file of thing 2"):
        downloader.get(Pin("thing", "2"), "x86_64", tmp_path / "out")
    (folder / NAME).write_bytes(stray.read_bytes())
    with pytest.raises(ToolError, match="hash mismatch"):
        downloader.get(Pin("thing", "1", origin="url", url=server.url), "x86_64", tmp_path / "out")


@pytest.mark.parametrize("hashes", [True, False], ids=["offered", "not offered"])
def test_the_best_file_that_the_lock_names_is_taken(tmp_path, hashes):
    plain = make_wheel(tmp_path / "index", "thing", "1")
    make_wheel(tmp_path / "index", "thing", "1", {"a.py": ""}, tag="cp313-cp313-manylinux_2_28_x86_64")
    with serve_index(tmp_path / "index", hashes) as index:
        path, pin = Downloader(str(index)).get(
            Pin("thing", "1", [sha256(plain), "0" * 64]), "x86_64", tmp_path / "a"
        )
        assert (list(path.parent.iterdir()), pin.hashes) == ([tmp_path / "a" / plain.name], (sha256(plain),))
        with pytest.raises(ToolError, match="hash mismatch for thing 1"):
            Downloader(str(index)).get(Pin("thing", "1", ["0" * 64]), "x86_64", tmp_path / "b")
    assert list(tmp_path.glob("b/*")) == []
