"""The examples of the guide for moving from the official image. test_certificates.py builds the CA's."""

import json
import subprocess
import uuid

import pytest
import yaml

from support import manual, serving
from support.containers import ENVIRONMENT, free_port
from support.examples import EXAMPLES, build_example
from support.index import serve_index
from support.launcher import stand_in_image
from support.wheels import make_wheel
from vllm_images.network import host_network

POD = yaml.safe_load((EXAMPLES / "pod.yaml").read_text())["spec"]["containers"][0]

# Like vLLM, the stand-in needs its chat template before it answers.
ANSWER_HEALTH = """
import http.server
open(next(word for word in sys.argv if word.startswith("--chat-template=")).partition("=")[2])
os.chdir("/tmp")
open("health", "w").close()
http.server.HTTPServer(("127.0.0.1", 8000), http.server.SimpleHTTPRequestHandler).serve_forever()
"""
DECODE_AUDIO = """
import io, wave
from vllm.multimodal.media.audio import load_audio
recording = io.BytesIO()
with wave.open(recording, "wb") as file:
    file.setparams((1, 2, 8000, 0, "NONE", ""))
    file.writeframes(bytes(16000))
recording.seek(0)
print(len(load_audio(recording, sr=8000)[0]))
"""


def with_index(containers, image, url):
    return containers.derive(image, f"ENV PIP_INDEX_URL={url} UV_DEFAULT_INDEX={url}")


def test_the_guide_shows_the_dockerfiles_as_they_are():
    shown = manual.blocks(manual.read("guides/official-image.md"), "dockerfile")
    assert sorted(shown) == sorted(path.read_text() for path in EXAMPLES.glob("*.Dockerfile"))


def test_pip_adds_a_package_and_the_gate_passes(containers, image, tmp_path):
    make_wheel(tmp_path, "humanize", "1.0", {"humanize.py": ""})
    with serve_index(tmp_path) as url:
        derived = build_example(containers, "pip", with_index(containers, image, url))
    assert containers.python(derived, "import humanize, os; print(os.getuid())").output == "2000\n"


@pytest.mark.slow
def test_uv_adds_audio_support(containers, image):
    host = host_network()
    if host.ca_file:
        image = build_example(containers, "ca", image, {"company-ca.crt": host.ca_file.read_bytes()})
    derived = build_example(containers, "audio", with_index(containers, image, host.index_url))
    result = containers.python(derived, DECODE_AUDIO, timeout=300)
    assert result.stdout.endswith("8000\n"), result.output


def test_the_compose_service_becomes_healthy_and_uses_its_caches(
    engine, client, session_containers, image, tmp_path
):
    """The launcher and curl are real, and vLLM is a stand-in."""
    environment = json.dumps(ENVIRONMENT | {"STAND_IN_CODE": ANSWER_HEALTH})
    (tmp_path / "test.yaml").write_text(
        f"services: {{vllm: {{network_mode: none, ports: !reset [], restart: 'no', environment: {environment}}}}}"
    )
    files = [f"--file={EXAMPLES / 'compose.yaml'}", f"--file={tmp_path / 'test.yaml'}"]
    command = engine.command("compose", f"--project-name=vllm-images-test-{uuid.uuid4().hex[:12]}", *files)
    environ = engine.env | {"IMAGE": stand_in_image(session_containers, image)}

    def compose(*words):
        return subprocess.run([*command, *words], env=environ, capture_output=True, text=True)

    try:
        up = compose("up", "--wait", "--pull=never", "--wait-timeout=60")
        container = compose("ps", "--all", "--quiet").stdout.strip()
        log = serving.log(client.containers.get(container)) if container else ""
    finally:
        compose("down", "--volumes", "--timeout=0")
    assert up.returncode == 0, up.stderr + log
    seen = json.loads(next(line for line in log.splitlines() if line.startswith("{")))["environ"]
    assert seen["HF_HOME"] == "/root/.cache/huggingface"
    assert seen["VLLM_CACHE_ROOT"].startswith("/root/.cache/vllm")


def test_the_pods_command_gets_the_start_up_checks(containers, image, device):
    """This container has neither the pod's shared memory nor a GPU."""
    result = containers.run(image, POD["args"], entrypoint=POD["command"])
    assert result.code == 78, result.output
    assert {"cpu": "/dev/shm", "cuda": "GPU"}[device] in result.stderr


@pytest.mark.cpu
@pytest.mark.slow
def test_the_pods_command_serves_on_a_fips_host(containers, image, hub_options):
    serving.download_model(containers, image, hub_options)
    port = free_port()
    container = containers.start(
        image,
        [*POD["args"], "--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--dtype=float32"],
        entrypoint=POD["command"],
        environment={"HF_HUB_OFFLINE": "1", "OPENSSL_FORCE_FIPS_MODE": "1"},
        volumes={serving.MODEL_VOLUME: {"bind": serving.MODEL_CACHE, "mode": "ro"}},
        network_mode="host",
        shm_size="1g",
    )
    assert "Paris" in serving.Server(container, f"http://127.0.0.1:{port}").wait_until_ready().answer()
    assert serving.stop(container) in (0, 143)
