"""One image with all four extras, each of them doing real work.

Once the models are downloaded no container has a network: those that talk to each other share one loopback.
"""

import json
import re

import pytest

from support import builds
from support.containers import Containers, wait_for
from support.layers import digests_through
from support.serving import (
    MODEL,
    MODEL_CACHE,
    MODEL_VOLUME,
    QUESTION,
    SMALL,
    START_SECONDS,
    assert_running,
    download_model,
    log,
)

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

EXTRAS = ["audio", "bench", "ray", "runai"]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Two servers would otherwise bind their threads to the same cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
WHISPER = "openai/whisper-tiny"
SPOKEN = "The weather is very good today, and we are going to the park."
# Each sample twice makes it 32 kHz, so the server has to resample to the 16 kHz that Whisper hears.
RECORD = f"""
USER 0
RUN apt-get update && apt-get install --yes --no-install-recommends flite
RUN flite -voice slt -t "{SPOKEN}" -o /said.wav
RUN python -c "import soundfile as s; x, hz = s.read('/said.wav'); s.write('/speech.flac', x.repeat(2), 2 * hz)"
USER 2000:0
"""
DOWNLOAD_WHISPER = f"""
from huggingface_hub import snapshot_download
snapshot_download({WHISPER!r}, allow_patterns=["*.json", "*.txt", "*.safetensors"])
"""
CLIENT = "import openai; client = openai.OpenAI(base_url='http://127.0.0.1:8000/v1', api_key='none')\n"
TRANSCRIBE = f"""
with open("/speech.flac", "rb") as speech:
    print(client.audio.transcriptions.create(model={WHISPER!r}, file=speech, language="en", temperature=0).text)
"""
CHAT = f"""
reply = client.chat.completions.create(model={MODEL!r}, max_tokens=16, **{QUESTION!r})
print(reply.choices[0].message.content)
"""
ON_EACH_RAY_NODE = """
import glob, json, ray
ray.init("127.0.0.2:6379")
where = ray.remote(lambda: glob.glob("/tmp/role-*"))
tasks = [where.options(resources={f"node:127.0.0.{number}": 0.01}).remote() for number in (2, 3)]
print(json.dumps(ray.get(tasks, timeout=120)))
"""


@pytest.fixture(scope="module")
def extras_image(module_containers, same_choices):
    return builds.build(module_containers, *same_choices, *(f"--extra={name}" for name in EXTRAS))


def start(containers, image, command, beside=None):
    return containers.start(
        image,
        command,
        environment=ENVIRONMENT,
        volumes={MODEL_VOLUME: {"bind": MODEL_CACHE, "mode": "ro"}},
        network_mode=f"container:{beside.id}" if beside else "none",
        shm_size="1g",
        healthcheck={"test": ["NONE"]},
    )


def inside(container, *command, code=0):
    done = container.exec_run(["timeout", "300", *command])
    output = done.output.decode(errors="replace")
    assert done.exit_code == code, output
    return output


def wait_until_serving(*nodes):
    def serving():
        for node in nodes:
            assert_running(node)
        return "Application startup complete" in log(nodes[0])

    wait_for(serving, START_SECONDS, "the server to be ready")


def test_extras_leave_the_torch_and_nvidia_layers_alone(extras_image, image, engine, client, containers):
    assert digests_through(engine, extras_image, "torch") == digests_through(engine, image, "torch")
    assert builds.layers(client, extras_image) != builds.layers(client, image)
    assert builds.facts(containers, extras_image)["extras"] == EXTRAS


def test_whisper_loaded_by_runais_streamer_transcribes_a_recording(extras_image, containers, hub_options):
    volumes = {MODEL_VOLUME: {"bind": MODEL_CACHE}}
    download = containers.python(
        extras_image, DOWNLOAD_WHISPER, 900, user="0", volumes=volumes, **hub_options
    )
    assert download.code == 0, download.output
    options = ["--load-format=runai_streamer", "--enforce-eager", "--dtype=float32"]
    command = [WHISPER, "--kv-cache-memory-bytes=256M", "--max-num-batched-tokens=2048", *options]
    server = start(containers, containers.derive(extras_image, RECORD), command)
    wait_until_serving(server)
    assert "Loading safetensors using Runai Model Streamer" in log(server)
    heard = inside(server, "python", "-c", CLIENT + TRANSCRIBE)
    assert re.findall(r"\w+", heard.lower()) == re.findall(r"\w+", SPOKEN.lower())


class TestOneModelInTwoContainers:
    """Half of the layers in each, by vLLM's own executor: its Ray executor does not run on CPUs."""

    @pytest.fixture(scope="class")
    @classmethod
    def nodes(cls, extras_image, engine, client, hub_options):
        with Containers(engine, client) as containers:
            download_model(containers, extras_image, hub_options)
            # Not eager: only the warm-up for compilation makes the buffers that the second stage receives into.
            small = [*SMALL, "--max-num-batched-tokens=256"]
            command = [MODEL, *small, "--pipeline-parallel-size=2", "--nnodes=2", "--master-addr=127.0.0.1"]
            first = start(containers, extras_image, [*command, "--node-rank=0"])
            second = start(containers, extras_image, [*command, "--node-rank=1", "--headless"], first)
            wait_until_serving(first, second)
            yield first, second

    def test_it_answers(self, nodes):
        assert "Paris" in inside(nodes[0], "python", "-c", CLIENT + CHAT)
        assert ["Worker_PP1" in log(node) for node in nodes] == [False, True]

    def test_vllm_bench_measures_it_and_draws_its_plots(self, nodes):
        load = ["--dataset-name=random", "--random-input-len=32", "--random-output-len=8", "--num-prompts=4"]
        files = ["--save-result", "--result-dir=/tmp/bench", "--result-filename=run.json"]
        plots = ["--plot-timeline", "--plot-dataset-stats"]
        said = inside(
            nodes[0], "vllm", "bench", "serve", "--model", MODEL, "--ignore-eos", *load, *files, *plots
        )
        result = json.loads(inside(nodes[0], "cat", "/tmp/bench/run.json"))
        assert (result["completed"], result["total_output_tokens"]) == (4, 32), said
        written = inside(nodes[0], "find", "/tmp/bench", "-type", "f", "-size", "+10k").split()
        assert {"html", "png"} <= {name.rpartition(".")[2] for name in written}, said


def test_ray_joins_two_containers_but_vllm_refuses_it_on_cpus(extras_image, containers, hub_options):
    download_model(containers, extras_image, hub_options)
    ray = [
        "ray",
        "start",
        "--block",
        "--num-cpus=1",
        "--object-store-memory=100000000",
        "--disable-usage-stats",
    ]
    head = start(
        containers, extras_image, [*ray, "--head", "--node-ip-address=127.0.0.2", "--include-dashboard=false"]
    )
    wait_for(lambda: assert_running(head) or "Ray runtime started" in log(head), 180, "Ray's head")
    join = [
        "--address=127.0.0.2:6379",
        "--node-ip-address=127.0.0.3",
        "--dashboard-agent-listen-port=0",
        "--min-worker-port=20000",
        "--max-worker-port=20099",
    ]
    worker = start(containers, extras_image, [*ray, *join], head)
    wait_for(lambda: assert_running(worker) or "Ray runtime started" in log(worker), 180, "Ray's worker")
    for node, role in ((head, "head"), (worker, "worker")):
        inside(node, "touch", f"/tmp/role-{role}")
    found = inside(head, "python", "-c", ON_EACH_RAY_NODE)
    assert json.dumps([["/tmp/role-head"], ["/tmp/role-worker"]]) in found

    options = ["--enforce-eager", "--pipeline-parallel-size=2", "--distributed-executor-backend=ray"]
    refusal = inside(head, "vllm", "serve", MODEL, *SMALL, *options, code=1)
    assert "Connected to Ray cluster" in refusal
    assert "current platform cpu does not support ray" in refusal
