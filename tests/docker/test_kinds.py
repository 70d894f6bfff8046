"""Each kind of model on a real server: the checks of `test`, the line that `serve` prints, and `warm`'s requests.

A chat model is in test_serving.py, and the planted faults are in tests/unit/test_tasks.py.
"""

import json
import os
import shutil
import struct
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest
from huggingface_hub import snapshot_download

from support import builds, serving
from support.command import succeeds, vllm_images
from vllm_images import serve
from vllm_images.acceptance import checks
from vllm_images.acceptance.pod import prepare_pod
from vllm_images.acceptance.results import Failed
from vllm_images.network import host_network
from vllm_images.paths import CONTEXT
from vllm_images.serve.container import send
from vllm_tools.image.start.warm import requests

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
THINKING = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\nFirst I list ten facts about the country.\n1."
)


@pytest.fixture(scope="module", autouse=True)
def volume(module_containers):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_IMAGES_VOLUME", module_containers.volume())
        yield


@pytest.fixture(scope="module")
def uncompiled(image, module_containers):
    return module_containers.derive(image, "ENV TORCH_COMPILE_DISABLE=1 FAST_START=1")


@pytest.fixture(scope="module")
def with_audio(uncompiled, client, module_containers):
    labels, network = client.images.get(uncompiled).labels, host_network()
    locks = CONTEXT / "requirements" / labels["vllm-images.release"] / f"cpu-{labels['vllm-images.sources']}"
    files = {"audio.txt": (locks / "extra-audio.txt").read_bytes()}
    variables = f"PYPI_INDEX={network.index_url}"
    if network.ca_file:
        files["ca.pem"] = network.ca_file.read_bytes()
        variables += " SSL_CERT_FILE=/given/ca.pem"
    add = f"RUN --mount=target=/given {variables} vllm-add --no-gate -r /given/audio.txt"
    return module_containers.derive(uncompiled, f"USER root\n{add}\nUSER 2000:0", files)


@pytest.fixture(scope="module")
def downloaded(tmp_path_factory):
    patterns = ["config.json", "tokenizer*.json", "model.safetensors"]
    return snapshot_download(
        serving.MODEL, allow_patterns=patterns, local_dir=tmp_path_factory.mktemp("smol")
    )


@pytest.fixture
def smol(downloaded, tmp_path):
    """A copy of the chat model, to be changed."""
    yield shutil.copytree(downloaded, tmp_path / "smol", ignore=shutil.ignore_patterns(".cache"))
    shutil.rmtree(tmp_path / "smol")


def set_template(model, template):
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


@pytest.fixture
def start(engine, uncompiled):
    def started(model, *arguments, image=uncompiled):
        pod = prepare_pod(engine, image, "cpu", str(model), stack)
        pod = replace(pod, arguments=[*pod.arguments, "--enforce-eager", *arguments])
        server = stack.enter_context(pod.server())
        stack.callback(lambda: print(server.log()))
        checks.starts(server)
        return replace(pod.plan, port=int(server.url.rpartition(":")[2])), server

    with ExitStack() as stack:
        yield started


def pasted(plan, server):
    """What the line that `serve` prints gets as its answer."""
    plan = replace(plan, made_key=server.headers["Authorization"].removeprefix("Bearer "))
    with server.http() as http:
        line = plan.curl(serve._task(plan, http))
    return json.loads(
        subprocess.check_output(["sh", "-c", line], env=os.environ | {"VLLM_API_KEY": plan.key})
    )


def warmed(server):
    """The kinds of `warm`'s requests whose answers it would compare."""
    with server.http() as http:
        return {kind for kind, answer in requests.answered(partial(send, http), "cpu", True) if answer}


def test_the_command_passes_an_embedding_model(uncompiled):
    done = vllm_images("test", uncompiled, "--model", MINILM)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "passed   server: answers: embedding: the question's similarity" in done.stdout
    assert "skipped  server: streams: embedding has no stream" in done.stdout


@pytest.mark.parametrize("given_as", ["name", "snapshot"])
def test_an_embedding_model(start, tmp_path, given_as):
    """In a snapshot of the Hub's cache every file is a link, and so is that of the pooling module."""
    model, files = MINILM, ["*.json", "model.safetensors"]
    if given_as == "snapshot":
        model = snapshot_download(MINILM, allow_patterns=files, cache_dir=tmp_path)
    plan, server = start(model, "--disable-fastapi-docs")
    assert "Found pooling configuration" in server.log()
    assert checks.answers(server).startswith("embedding: ")
    assert len(pasted(plan, server)["data"][0]["embedding"]) == 384
    assert warmed(server) == {"embedding", "long"}


def test_a_reranker(start):
    plan, server = start("cross-encoder/ms-marco-MiniLM-L6-v2")
    assert checks.answers(server).startswith("reranking: ")
    assert "Paris" in pasted(plan, server)["results"][0]["document"]["text"]
    assert warmed(server) == {"reranking", "long"}
    checks.stops_in_time(server)


def test_a_speech_model(start, with_audio):
    plan, server = start(WHISPER, image=with_audio)
    assert checks.answers(server) == "transcription: ' The weather is good today.'"
    assert "weather" in checks.streams(server)
    assert "weather" in pasted(plan, server)["text"]
    assert warmed(server) == {"transcription"}
    checks.stops_in_time(server)


def test_a_speech_model_without_the_audio_extra(start):
    _, server = start(WHISPER)
    with pytest.raises(Failed, match="no library that decodes audio") as failure:
        checks.answers(server)
    assert "--extra audio" in failure.value.fix


def test_warm_compares_a_speech_models_words(with_audio, containers):
    command = ["warm", with_audio, "--tag", builds.new_tag(containers), "--", WHISPER, "--enforce-eager"]
    said = succeeds(vllm_images(*command, "--kv-cache-memory-bytes=512M", env={"VLLM_NO_USAGE_STATS": "1"}))
    assert "It answered these requests: transcription." in said
    assert "Its answers are the same." in said


def test_a_model_with_no_chat_template(start, smol):
    set_template(smol, None)
    plan, server = start(smol)
    assert checks.answers(server).startswith("completion: ' Paris")
    assert "Paris" in checks.streams(server)
    assert "Paris" in pasted(plan, server)["choices"][0]["text"]
    assert warmed(server) == {"greedy", "long"}
    checks.stops_in_time(server)


def test_a_reasoning_model(start, smol):
    """Two unused tokens become those of vLLM's parser, and the template starts a long thought."""
    for file in smol.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>"))
    set_template(smol, THINKING)
    plan, server = start(smol, "--reasoning-parser=deepseek_r1", "--enable-force-include-usage")
    assert checks.answers(server).startswith("chat: it reasons ")
    assert "pieces" in checks.streams(server)
    assert pasted(plan, server)["choices"][0]["message"]["reasoning"]


def test_a_model_with_nan_in_its_weights(start, smol):
    with (smol / "model.safetensors").open("r+b") as weights:
        (length,) = struct.unpack("<Q", weights.read(8))
        weights.seek(8 + length + json.loads(weights.read(length))["model.norm.weight"]["data_offsets"][0])
        weights.write(b"\xff\x7f")
    with pytest.raises(Failed, match=r"it said ''|NaN"):
        checks.answers(start(smol)[1])
