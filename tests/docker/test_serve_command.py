"""`vllm-images serve` as a user runs it: once with vLLM, and with a stand-in for the ways it can end."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from support import stand_in_server
from support.command import fails, vllm_images
from support.containers import ENVIRONMENT, free_port, wait_for
from support.loopback import answering

pytestmark = pytest.mark.cpu

# Takes the server's place in the real image, and answers every request with what it was given.
STAND_IN = """
import http.server, json, os, signal, sys, time

arguments = sys.argv[1:]
if "--fail" in arguments:
    print("(Worker) ValueError: the real reason", flush=True)
    sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
signal.signal(signal.SIGTERM, lambda *_: print("stopped in good order", flush=True) or os._exit(0))
if "--slow" in arguments:
    print("loading", flush=True)
    time.sleep(600)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        local = arguments[0].startswith("/") and open(arguments[0] + "/config.json").read()
        ca = "BEGIN CERTIFICATE" in open(os.environ["SSL_CERT_FILE"]).read()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"environment": dict(os.environ), "config": local, "ca": ca}).encode())
    do_POST = do_GET
    def do_DELETE(self):
        if self.path == "/memory":
            os.system("python -c 'b\\"x\\" * 2**30'")
        os._exit(0)

given = dict(zip(arguments, arguments[1:]))
http.server.HTTPServer((given.get("--host", ""), int(given.get("--port", 8000))), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def stand_in(module_containers, image):
    lines = 'COPY server.py /\nENTRYPOINT ["python", "/server.py"]\nHEALTHCHECK NONE'
    return module_containers.derive(image, lines, {"server.py": STAND_IN})


@pytest.fixture
def volume(containers):
    return containers.volume()


@pytest.fixture
def folder(tmp_path):
    """A model folder with an awkward name, for its owner's eyes only."""
    path = tmp_path / "my model, v1:2"
    path.mkdir(mode=0o700)
    (path / "config.json").write_text("{}")
    return path


@pytest.fixture
def serving(engine, client, volume, tmp_path):
    """Runs the command in its own process group, as a terminal does, and checks that it leaves nothing."""

    @contextmanager
    def run(image, *arguments, **variables):
        port, out, log = free_port(), tmp_path / "out", tmp_path / "log"
        command = [
            Path(sys.executable).with_name("vllm-images"),
            "serve",
            "--image",
            image,
            "--port",
            str(port),
        ]
        env = engine.env | ENVIRONMENT | {"VLLM_IMAGES_VOLUME": volume} | variables
        with out.open("w") as stdout, log.open("w") as stderr:
            # Under nohup, the tests would pass an ignored SIGHUP on.
            process = subprocess.Popen(
                ["env", "--default-signal=HUP", *command, *arguments],
                env=env,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

        def ask(timeout=60, **exported):
            wait_for(lambda: out.read_text() or process.poll() is not None, timeout, "the curl line")
            assert out.read_text().startswith("curl "), log.read_text()
            pasted = ["sh", "-c", out.read_text()]
            return json.loads(subprocess.check_output(pasted, env=os.environ | exported, timeout=120))

        def own_containers():
            return client.containers.list(all=True, filters={"volume": volume}, ignore_removed=True)

        try:
            yield SimpleNamespace(
                process=process, port=port, ask=ask, log=log.read_text, containers=own_containers
            )
            assert "Traceback" not in log.read_text().rpartition("Ctrl-C stops it")[0]
            assert own_containers() == []
            with socket.socket() as probe:
                assert probe.connect_ex(("127.0.0.1", port)) != 0
        finally:
            process.kill()
            process.wait()
            for container in own_containers():
                container.remove(force=True)

    return run


def test_the_printed_curl_line_gets_a_right_answer_and_ctrl_c_cleans_up(serving, image, containers, volume):
    with serving(image, "--", "--enforce-eager", "--max-model-len", "1024") as server:
        assert "Paris" in server.ask(timeout=600)["choices"][0]["message"]["content"]
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(60) == 130
    kept = containers.run(image, ["/cache/huggingface/hub"], entrypoint="ls", volumes=[f"{volume}:/cache"])
    assert "SmolLM2-135M-Instruct" in kept.stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda stop: stop.name)
def test_a_signal_stops_a_server_that_had_the_hosts_settings(serving, stand_in, folder, stop):
    with serving(stand_in, folder, HF_TOKEN="s3cret") as server:
        seen = server.ask()
        assert (seen["environment"]["HF_TOKEN"], seen["config"], seen["ca"]) == ("s3cret", "{}", True)
        os.killpg(server.process.pid, stop)
        assert server.process.wait(60) == 128 + stop
    assert "stopped in good order" in server.log()
    assert "s3cret" not in server.log()


def test_off_loopback_a_key_is_made_and_shown_once(serving, image, containers, folder):
    program = f"#!/opt/venv/bin/python\n{Path(stand_in_server.__file__).read_text()}\nmain()\n"
    launched = containers.derive(image, "COPY --chmod=755 vllm /opt/venv/bin/vllm", {"vllm": program})
    with serving(launched, folder, "--host", "0.0.0.0", FAST_START="0") as server:
        assert server.ask() == {"error": "Unauthorized"}
        (key,) = re.findall(r"^export VLLM_API_KEY=(\w{32,})$", server.log(), re.MULTILINE)
        assert server.ask(VLLM_API_KEY=key)["choices"]
        server.process.terminate()
        server.process.wait(60)
    assert server.log().count(key) == 1


def test_a_server_that_fails_ends_in_its_reason(serving, stand_in, folder):
    with serving(stand_in, folder, "--", "--fail") as server:
        assert server.process.wait(60) == 1
    assert (
        "before it was ready, with status 1. Its last error was: ValueError: the real reason" in server.log()
    )
    assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("path", "reason"), [("/", "."), ("/memory", ": the kernel killed one of its processes")]
)
def test_a_server_that_ends_with_status_0_and_no_stop_signal_has_failed(
    serving, stand_in, folder, path, reason
):
    with serving(stand_in, folder) as server:
        server.ask()
        server.containers()[0].update(mem_limit="100m", memswap_limit="100m")
        with pytest.raises(httpx.TransportError):
            httpx.delete(f"http://127.0.0.1:{server.port}{path}", trust_env=False, timeout=60)
        assert server.process.wait(60) == 1
    assert f"error: The server stopped on its own, with status 0{reason}" in server.log()


def test_docker_stop_is_no_failure(serving, stand_in, folder):
    with serving(stand_in, folder) as server:
        server.ask()
        server.containers()[0].stop()
        assert server.process.wait(60) == 0


def test_a_port_is_not_shared_with_another_server(serving, stand_in, folder, engine):
    with serving(stand_in, folder, "--", "--slow") as first:
        wait_for(lambda: "loading" in first.log(), 60, "the first server")
        second = vllm_images(
            "serve", "--image", stand_in, "--port", first.port, folder, engine=engine, timeout=60
        )
        assert "is in use" in fails(second)
        if engine.private:  # Without a bridge, the port stays free until the model is loaded.
            with answering({"/health": (200, {}, b"")}, port=first.port) as other:
                wait_for(lambda: len(other.logins) > 2, 60, "the command to ask the other server")
        first.process.terminate()
        first.process.wait(60)
    assert "Ready" not in first.log()


def test_a_rejected_token_stays_out_of_the_container(serving, stand_in):
    with (
        answering({"/a/b/resolve/main/config.json": (200, {}, b"")}, rejected="Bearer expired") as hub,
        serving(stand_in, "a/b", HF_ENDPOINT=hub.url, HF_TOKEN="expired") as server,
    ):
        assert "HF_TOKEN" not in server.ask()["environment"]
        server.process.terminate()
        server.process.wait(60)
    assert "the Hub rejects your token" in server.log()


def test_only_a_cached_model_is_served_without_the_hub(serving, stand_in, containers, volume):
    away = f"http://127.0.0.1:{free_port()}"
    with serving(stand_in, "a/b", HF_ENDPOINT=away) as server:
        assert server.process.wait(60) == 1
    assert f"Cannot reach {away}" in server.log()

    snapshots = "/cache/huggingface/hub/models--a--b/snapshots"
    containers.run(stand_in, ["-p", snapshots], entrypoint="mkdir", volumes=[f"{volume}:/cache"])
    with serving(stand_in, "a/b", HF_ENDPOINT=away) as server:
        assert server.ask()["environment"]["HF_HUB_OFFLINE"] == "1"
        server.containers()[0].kill()
        assert server.process.wait(60) == 1
    assert "lack of memory" in server.log()


def test_a_model_that_does_not_exist_starts_nothing(serving, image):
    with answering({}) as hub, serving(image, "a/absent", HF_ENDPOINT=hub.url) as server:
        assert server.process.wait(60) == 1
    assert "a/absent does not exist" in server.log()
    assert "Starting" not in server.log()
