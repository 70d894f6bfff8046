"""Five small models are warmed, and then served as a replica would serve them. Run these as root."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from vllm_tools.image.start import warm, warm_caches
from vllm_tools.image.start.caches import PRIVATE_FOLDERS, cpu_key
from vllm_tools.image.start.system import System
from vllm_tools.image.start.warm import layer, report

MODELS = [sys.executable, str(Path(__file__).with_name("random_models.py"))]
# Each model's arguments, and the text in the log that shows which code serves it.
KINDS = {
    "native": (["--model-impl=vllm"], "Resolved architecture: Qwen3ForCausalLM"),
    **dict.fromkeys(
        ("llama", "qwen2", "gemma"), (["--model-impl=transformers"], "Using Transformers modeling backend")
    ),
    "mxfp4": (["--moe-backend=triton"], "OAITritonMxfp4Experts"),
}
SMALL = [
    "--gpu-memory-utilization=0.1",
    "--kv-cache-memory-bytes=1G",
    "--max-model-len=16384",
    "--max-num-seqs=64",
]
SAMPLING = [{"temperature": 0}, {"top_k": 20}, {"top_p": 0.9, "seed": 1}, {"logprobs": 5}, {}]
START_SECONDS = 1200


def as_user(uid, home, fast):
    """Options of subprocess for a user with empty caches, whose server asks no other machine."""
    (own := home / str(uid)).mkdir(exist_ok=True)
    os.chown(own, uid, 0)
    environment = os.environ | {variable: f"{own}/{name}" for variable, name in PRIVATE_FOLDERS.items()}
    environment |= {name: str(own) for name in ("HOME", "HF_HOME", "VLLM_CONFIG_ROOT", "TMPDIR")}
    environment |= {"FAST_START": str(int(fast)), "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "FLASHINFER_CUBINS_REPOSITORY": "http://127.0.0.1:9/"}
    return {"user": uid, "group": 0, "env": environment, "cwd": own, "stderr": subprocess.STDOUT}


def run_warm(words, **options):
    """Returns its report and its output, and leaves /tmp as a new container has it."""
    try:
        done = subprocess.run(
            [sys.executable, warm.PROGRAM, *words], stdout=subprocess.PIPE, text=True, **options
        )
        assert done.returncode == 0, done.stdout
        if (added := Path(warm.RESULT, warm.LAYER)).exists():
            shutil.copytree(added, warm.STORE, dirs_exist_ok=True)
        return report.read(Path(warm.RESULT)), done.stdout
    finally:
        for path in Path("/tmp").glob("vllm-images-*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def home(kind):
    """pytest's own temporary folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def words(kind, home):
    subprocess.run([*MODELS, kind, home / "model"], check=True)
    return [str(home / "model"), *SMALL, *KINDS[kind][0]]


@pytest.fixture(scope="module")
def cold(words, home):
    """The report of a first start, whose caches are in the store from now on."""
    yield run_warm(words, **as_user(2000, home, fast=True))[0]
    for folder in Path(warm.STORE).iterdir():
        shutil.rmtree(folder)


class Replica:
    def __init__(self, process, client, log):
        self.process, self.client, self.log = process, client, log

    def is_ready(self):
        try:
            return self.client.get("/health").is_success
        except httpx.TransportError:
            return False

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while not self.is_ready():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.5)
        self.children = psutil.Process(self.process.pid).children(recursive=True)
        return self

    def answer(self, length):
        prompt = random.Random(length).choices(range(300, 4000), k=length)
        body = {"prompt": prompt, "max_tokens": 32, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        reply = self.client.post("/v1/completions", json=body | {"return_token_ids": True})
        (choice,) = reply.raise_for_status().json()["choices"]
        return {
            "prompt": prompt,
            "tokens": choice["token_ids"],
            "logprobs": choice["logprobs"]["token_logprobs"],
        }

    def answer_a_crowd(self):
        """Batches of many sizes, which mix the ways to sample."""

        def ask(number):
            chance = random.Random(-number)
            prompt = chance.choices(range(300, 4000), k=chance.randrange(1, 900))
            body = {"prompt": prompt, "max_tokens": chance.randrange(1, 60), "ignore_eos": True}
            self.client.post("/v1/completions", json=body | chance.choice(SAMPLING)).raise_for_status()

        with ThreadPoolExecutor(70) as pool:
            list(pool.map(ask, range(300)))

    def status(self):
        """The launcher's, once no process is left that could hold the GPU's memory."""
        status = self.process.wait(60)
        assert not psutil.wait_procs(self.children, 20)[1]
        return status


@contextmanager
def replica(words, home, uid):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["vllm", "serve", *words, "--host=127.0.0.1", f"--port={port}"]
    with (
        (log := home / f"{uid}.log").open("w") as output,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as client,
        subprocess.Popen(command, stdout=output, **as_user(uid, home, fast=True)) as process,
    ):
        try:
            yield Replica(process, client, log).wait_until_ready()
        finally:
            process.terminate()
            print(log.read_text())


def test_another_user_gets_the_same_answers_from_a_fast_start_and_compiles_nothing(cold, words, home):
    warmed, said = run_warm([warm.PROVE, *words], **as_user(2001, home, fast=True))
    print(
        f"Ready after {cold.seconds:.0f} s and {warmed.seconds:.0f} s. Bit for bit: {warmed.answers == cold.answers}"
    )
    assert {"greedy", "sampled", "structured", "long"} <= set(warmed.kinds)
    assert len(cold.answers) > 10
    assert report.agree(cold, warmed)
    assert warmed.compiled == []
    assert "vllm-images: note" not in said  # Each hook says when it has had no effect.


def test_a_normal_start_gives_the_same_answers(cold, words, home):
    normal = run_warm([warm.PROVE, *words], **as_user(2004, home, fast=False))[0]
    assert normal.answers == cold.answers


def test_a_replica_answers_as_transformers_does_and_stops_cleanly(kind, cold, words, home, real_driver):
    with replica(words, home, 2002) as server:
        answers = [server.answer(length) for length in (5, 18, 70, 150, 400, 1500)]
        server.answer(9000)
        server.answer_a_crowd()
        server.process.terminate()
        assert server.status() == 0
    judged = subprocess.run(
        [*MODELS, kind], input=json.dumps(answers), stdout=subprocess.PIPE, text=True, check=True
    )
    print("Errors:", errors := json.loads(judged.stdout.splitlines()[-1]))
    assert errors["server"] < 2 * errors["bfloat16"] < errors["wrong prompt"] / 2
    assert KINDS[kind][1] in (log := server.log.read_text())
    assert "Directly load AOT compilation" in log
    assert "Dynamo bytecode transform" not in log
    assert "NVIDIA artifactory" not in log or real_driver.gpus[0].capability[0] == 10
    # Most of these lengths are new to the caches.
    (stored,) = Path(warm.STORE, warm_caches.hardware(System())[0]).iterdir()
    assert list(layer.compiled(home / "2002", cpu_key(System()), stored)) == []


def test_a_dead_engine_core_ends_the_server_with_an_error(cold, words, home):
    with replica(words, home, 2003) as server:
        (engine,) = (child for child in server.children if "EngineCor" in child.name())
        engine.kill()
        assert server.status() == 1
    assert "no stop signal was sent" in server.log.read_text()
