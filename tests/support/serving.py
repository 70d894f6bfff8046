"""Real vLLM servers under the Kubernetes manifest's restrictions."""

import ssl
import time
from dataclasses import dataclass

import httpx
import openai
from docker.models.containers import Container

from support import manifests
from support.containers import free_port, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Outlives the tests, so that the model is downloaded once.
MODEL_VOLUME = "vllm-images-test-models"
MODEL_CACHE = "/home/vllm/.cache/huggingface"
SMALL = ["--max-model-len=1024", "--kv-cache-memory-bytes=256M", "--dtype=float32"]
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
START_SECONDS = 900
SECOND_KEY = "a-made-up-second-key"
# Inductor's libraries are in vLLM's cache for a model that is compiled ahead of time, and in its own for any other.
FIND_COMPILED = ["find", "/cache", "-regex", r".*/\(torch_compile_cache\|inductor\)/.*\.so"]

DOWNLOAD = f"""
from huggingface_hub import snapshot_download
snapshot_download({MODEL!r}, allow_patterns=["*.json", "*.txt", "*.safetensors"])
"""


@dataclass
class Server:
    container: Container
    url: str
    verify: ssl.SSLContext | bool = True

    def http(self):
        return httpx.Client(base_url=self.url, verify=self.verify, trust_env=False, timeout=120)

    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, http_client=self.http())

    def answer(self):
        with self.client() as client:
            reply = client.chat.completions.create(model=MODEL, max_tokens=16, **QUESTION)
        return reply.choices[0].message.content

    def wait_until_ready(self):
        def ready():
            assert_running(self.container)
            try:
                with self.http() as http:
                    return http.get("/health").is_success
            except httpx.TransportError:
                time.sleep(1)

        wait_for(ready, START_SECONDS, "the server to be ready")
        return self


def log(container):
    return container.logs().decode(errors="replace")


def assert_running(container):
    container.reload()
    assert container.status == "running", log(container)


def processes(container):
    """The state letter and name of each of the container's processes, zombies included."""
    listing = container.exec_run(["sh", "-c", "cat /proc/[0-9]*/stat 2>/dev/null"]).output.decode()
    parts = (line.partition(" (")[2].rpartition(") ") for line in listing.splitlines())
    return [(rest[:1], name) for name, _, rest in parts]


def stop(container):
    """`docker stop`, which kills after 5 s, and the exit status: 137 if it had to."""
    container.stop(timeout=5)
    return container.wait()["StatusCode"]


def download_model(containers, image, hub_options):
    volumes = {MODEL_VOLUME: {"bind": MODEL_CACHE}}
    result = containers.python(image, DOWNLOAD, timeout=900, user="0", volumes=volumes, **hub_options)
    assert result.code == 0, result.output


def start_server(containers, image, cache, uid, arguments=(), environment=None, mounts=()):
    """Start one as OpenShift would, with the downloaded model mounted read-only in the home folder."""
    port = free_port()
    options = manifests.restrictions("cpu", cache) | {"user": f"{uid}:0"}
    options["volumes"][MODEL_VOLUME] = {"bind": MODEL_CACHE, "mode": "ro"}
    container = containers.start(
        image,
        [
            MODEL,
            "--host=127.0.0.1",
            "--port",
            str(port),
            *("--api-key", "key", SECOND_KEY),
            *SMALL,
            *arguments,
        ],
        environment={"HF_HUB_OFFLINE": "1", **(environment or {})},
        network_mode="host",
        mounts=list(mounts),
        **options,
    )
    return Server(container, f"http://127.0.0.1:{port}")
