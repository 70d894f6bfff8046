"""deploy/compose.disaggregated.yaml, on the user's host, where each container has its own address on a bridge."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import builds
from support.command import succeeds
from support.containers import ENVIRONMENT
from support.serving import MODEL, MODEL_CACHE, MODEL_VOLUME, START_SECONDS, download_model
from support.user_host import HOME, user_host

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

# Long enough to fill several blocks of the cache.
PROMPT = "My parrot is called Humphrey. " + "It sits by the window and watches the street all day. " * 40
QUESTION = {
    "model": MODEL,
    "messages": [{"role": "user", "content": PROMPT + "What is my parrot called?"}],
    "temperature": 0,
    "max_tokens": 24,
}
KEY = "made-up"
CHAT = "http://127.0.0.1:8000/v1/chat/completions"
# Keys and values, for SmolLM2-135M's 30 layers, 3 heads and 64 dimensions, in float32.
BYTES_PER_TOKEN = 2 * 30 * 3 * 64 * 4


class Project:
    """One of the Compose files, with the downloaded model and with no compilation."""

    def __init__(self, host, image, file, servers):
        self.host, self.variables = host, {"IMAGE": image, "MODEL": MODEL, "VLLM_API_KEY": KEY}
        server = {
            "entrypoint": ["vllm-entrypoint", "--enforce-eager", "--dtype=float32", "--max-model-len=1024"],
            "environment": ENVIRONMENT | {"HF_HUB_OFFLINE": "1"},
            "volumes": [f"{HOME}/models:{MODEL_CACHE}/hub:ro"],
        }
        site = f"{HOME}/site-{file}"
        host.path(site).write_text(json.dumps({"services": dict.fromkeys(servers, server)}))
        self.command = ["docker", "compose", f"--file=deploy/{file}", f"--file={site}"]

    def compose(self, *words):
        return self.host.output(*self.command, *words, env=self.variables)

    def __enter__(self):
        up = ["up", "--wait", "--pull=never", f"--wait-timeout={START_SECONDS}"]
        done = self.host.run(*self.command, *up, env=self.variables)
        assert done.returncode == 0, done.stderr + self.compose("logs")
        return self

    def __exit__(self, *_):
        print(self.compose("logs"))
        self.compose("down", "--volumes", "--timeout=0")

    def ask(self):
        assert self.host.request("POST", CHAT, json=QUESTION).status_code == 401
        reply = self.host.request("POST", CHAT, json=QUESTION, headers={"Authorization": f"Bearer {KEY}"})
        return reply.raise_for_status().json()

    def inside(self, service, *command):
        return self.compose("exec", "-T", service, *command)

    def metric(self, service, name, label=""):
        text = self.inside(service, "curl", "--silent", "http://127.0.0.1:8000/metrics")
        (value,) = re.findall(rf"^vllm:{name}\{{.*{label}.*\}} (\S+)$", text, re.MULTILINE)
        return float(value)

    def received(self, service):
        return int(self.inside(service, "cat", "/sys/class/net/eth0/statistics/rx_bytes"))


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def nixl_image(module_containers, same_choices):
    return builds.build(module_containers, *same_choices, "--extra=nixl")


@pytest.fixture(scope="module")
def host(engine, client, module_containers, nixl_image, hub_options):
    download_model(module_containers, nixl_image, hub_options)
    repository = f"models--{MODEL.replace('/', '--')}"
    with user_host() as started:
        volume = Path(client.volumes.get(MODEL_VOLUME).attrs["Mountpoint"])
        started.upload(volume / "hub" / repository, f"models/{repository}")
        with subprocess.Popen(
            engine.command("save", nixl_image), env=engine.env, stdout=subprocess.PIPE
        ) as save:
            succeeds(started.run("docker", "load", stdin=save.stdout))
        yield started


def test_decode_answers_as_one_server_does_from_the_cache_that_prefill_sent(host, nixl_image):
    with Project(host, nixl_image, "compose.yaml", ["vllm"]) as single:
        expected = single.ask()
    tokens = expected["usage"]["prompt_tokens"]
    assert "parrot" in text_of(expected)

    servers = ["prefill", "decode"]
    with Project(host, nixl_image, "compose.disaggregated.yaml", servers) as pair:
        assert len({pair.inside(name, "readlink", "/proc/self/ns/net") for name in servers}) == 2
        before = pair.received("decode")
        assert text_of(pair.ask()) == text_of(expected)
        on_the_wire = pair.received("decode") - before
        sent = pair.metric("decode", "nixl_bytes_transferred_sum")
        sources = {
            (name, source): pair.metric(name, "prompt_tokens_by_source_total", f'source="{source}"')
            for name in servers
            for source in ("local_compute", "external_kv_transfer")
        }
        print(f"{tokens} tokens, {sent:.0f} bytes by NIXL, {on_the_wire} on the wire", sources, expected)
        assert tokens * BYTES_PER_TOKEN <= sent <= on_the_wire
        assert sources["prefill", "local_compute"] >= tokens - 1
        assert sources["decode", "external_kv_transfer"] >= tokens - 1
        assert sources["decode", "local_compute"] <= 1
        assert pair.metric("decode", "nixl_num_failed_transfers_total") == 0
