"""`test`, `warm` and the line that `serve` prints, with each kind of model and its faults on the stand-in server.

tests/docker/test_kinds.py does the same with real models.
"""

import json
import subprocess
import threading
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from support import stand_in_server
from vllm_images import serve
from vllm_images.acceptance import checks
from vllm_images.acceptance.results import Failed, Skipped
from vllm_images.network import Network
from vllm_images.serve.container import Server
from vllm_images.serve.plan import Plan
from vllm_tools.image.start.warm import requests
from vllm_tools.image.start.warm.report import Report, agree
from vllm_tools.spec.errors import ToolError

# curl would read a file for a form's value that starts so.
MODEL = "@it's a model"


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setenv("VLLM_STAND_IN_LOAD_SECONDS", "0")
    monkeypatch.setenv("VLLM_API_KEY", "key")

    def start(task, fault=None, uds=None, model=MODEL):
        monkeypatch.setattr(stand_in_server, "TASK", task)
        monkeypatch.setattr(stand_in_server, "FAULT", fault)
        options = SimpleNamespace(host="127.0.0.1", port=0, uds=uds, api_key="key", middleware=[])
        options.served_model_name = model
        served = stack.enter_context(stand_in_server.Server(options))
        threading.Thread(target=served.serve_forever, args=(0.01,)).start()
        stack.callback(served.shutdown)
        url = f"http://127.0.0.1:{served.server_address[1]}"
        return Server(None, "", url, model, {"Authorization": "Bearer key"})

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("task", "fault", "seen"),
    [
        ("chat", None, "chat: 'The stand-in"),
        ("chat", "is weak", "chat: '!!!"),
        ("chat", "has an adapter", "adapter legal: 'The stand-in"),
        ("completion", None, "completion: 'The stand-in"),
        ("completion", "is weak", "completion: '!!!"),
        ("reasoning", None, "chat: it reasons 'The stand-in"),
        ("transcription", None, "transcription: 'The weather"),
        ("transcription", "is foreign", "transcription: 'Das Wetter"),
        ("chat and transcription", None, "France?'; transcription: 'The weather"),
        ("chat and transcription", "has no decoder", "no transcription: the image has no library"),
        ("embedding", None, "embedding: the question's similarity"),
        ("token embedding", None, "embedding: the question's similarity"),
        ("reranking", None, "reranking: the question's score"),
        ("classification", None, "classification: 64 numbers"),
        ("pooling", None, "pooling: 64 numbers"),
    ],
)
def test_a_healthy_model_passes(stand_in, task, fault, seen):
    server = stand_in(task, fault)
    assert seen in checks.answers(server)
    if seen.startswith(("embedding", "reranking", "classification", "pooling")):
        with pytest.raises(Skipped, match="has no stream"):
            checks.streams(server)
    else:
        assert "pieces" in checks.streams(server)


@pytest.mark.parametrize(
    ("task", "fault", "message"),
    [
        *((task, "is mute", "it said ''") for task in ("chat", "completion", "reasoning")),
        *((task, "gives NaN", "NaN, constant") for task in ("chat", "completion", "reasoning")),
        *((task, "is constant", "NaN, constant") for task in ("chat", "completion")),
        ("chat", "has a broken template", "400: .*error in the template"),
        ("chat", "has a mute adapter", "adapter legal: .* it said ''"),
        ("reasoning", "only reasons", "ended with no answer"),
        ("transcription", "is mute", "it wrote ''"),
        ("transcription", "gives NaN", "it wrote '!!!"),
        ("transcription", "is constant", "both for a sentence and for silence"),
        ("transcription", "has no decoder", "no library that decodes audio"),
        ("chat and transcription", "is deaf", "both for a sentence and for silence"),
        *(
            (task, fault, message)
            for task in ("embedding", "classification", "pooling")
            for fault, message in {
                "is mute": "empty",
                "gives NaN": "NaN",
                "is constant": "same output",
            }.items()
        ),
        ("embedding", "is nearly constant", "same vector"),
        ("embedding", "gives zeros", "all zeros"),
        ("reranking", "is mute", "no valid answer"),
        ("reranking", "gives NaN", "NaN"),
        ("reranking", "is constant", "1 with its answer, and 1 with another"),
    ],
)
def test_a_broken_model_fails(stand_in, task, fault, message):
    with pytest.raises(Failed, match=message):
        checks.answers(stand_in(task, fault))


@pytest.mark.parametrize(("task", "seen"), [("embedding", "0.3162 with its"), ("reranking", "1 with its")])
def test_a_model_that_ranks_otherwise_passes_with_a_warning(stand_in, capsys, task, seen):
    assert seen in checks.answers(stand_in(task, "ranks wrongly"))
    assert "If the model is meant to rank English text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [("does not stream", "0 pieces"), ("is mute", "0 pieces"), ("breaks off", "a planted error")],
)
def test_a_broken_stream_fails(stand_in, fault, message):
    with pytest.raises(Failed, match=message):
        checks.streams(stand_in("chat", fault))


def test_the_default_model_must_give_the_right_answer(stand_in):
    with pytest.raises(Failed, match="is wrong"):
        checks.answers(stand_in("chat", model=serve.DEFAULT_MODEL))


def test_an_answer_must_come_within_the_timeout(stand_in):
    with pytest.raises(Failed, match=r"within 0\.1 s") as failure:
        checks.answers(replace(stand_in("chat", "is slow"), timeout=0.1))
    assert "--timeout" in failure.value.fix


def test_an_unknown_task_neither_passes_nor_fails(stand_in):
    with pytest.raises(ToolError, match="no task that can be judged"):
        checks.answers(stand_in("realtime"))


def announced(server, capsys):
    port = int(server.url.rpartition(":")[2])
    plan = Plan(None, Network(proxy_variables=["http_proxy"]), "image", MODEL, (), "cpu", port=port)
    with server.http() as client:
        serve._announce(plan, client, 1)
    return capsys.readouterr()


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("chat", '"content": "The stand-in'),
        ("completion", '"text": "The stand-in'),
        ("transcription", "The weather"),
        ("embedding", '"embedding": ['),
        ("reranking", "relevance_score"),
        ("classification", "probs"),
        ("pooling", '"data": [['),
        ("realtime", json.dumps(MODEL)),
    ],
)
def test_the_printed_curl_line_uses_the_model(stand_in, capsys, task, expected):
    said = announced(stand_in(task), capsys)
    assert expected in subprocess.run(["sh", "-c", said.out], capture_output=True, text=True).stdout
    assert "warning" not in said.err


def test_serve_names_the_extra_that_a_speech_model_lacks(stand_in, capsys):
    assert "--extra audio" in announced(stand_in("transcription", "has no decoder"), capsys).err


def test_warm_asks_each_adapter_and_compares_its_answer():
    asked = []

    def send(request):
        asked.append(request.body.get("model"))
        return 200 if request.route == "/v1/embeddings" else 404, '{"data": [{"embedding": [1]}]}'

    answered = list(requests.answered(send, "cpu", False, ["a", "b"]))
    assert list(filter(None, asked)) == ["a"] * 3 + ["b"]
    assert answered[-4:] == [("adapters", [1])] * 4


@pytest.fixture
def warm(stand_in, tmp_path_factory):
    def run(task, fault=None):
        stand_in(task, fault, uds := str(tmp_path_factory.mktemp("uds") / "s"))
        answered = list(requests.answered(partial(requests.send, uds, "key"), "cpu", with_batches=True))
        kinds = list(dict.fromkeys(kind for kind, _ in answered))
        return Report("", 0, kinds, [answer for _, answer in answered if answer], [])

    return run


@pytest.mark.parametrize(
    ("task", "kinds"),
    [
        ("chat", "greedy sampled seeded log-probabilities structured chat long batched"),
        ("completion", "greedy sampled seeded log-probabilities structured long batched"),
        ("transcription", "transcription"),
        ("embedding", "embedding long batched"),
        ("reranking", "reranking long batched"),
        ("classification", "classification long batched"),
        ("pooling", "pooling long batched"),
    ],
)
def test_warm_sends_the_tasks_requests_and_compares_their_answers(warm, task, kinds):
    cold = warm(task)
    assert cold.kinds == kinds.split()
    assert agree(cold, warm(task))
    assert not agree(cold, warm(task, "is constant"))
    assert not agree(cold, warm(task, "gives NaN"))


def test_warm_needs_the_audio_extra_only_for_a_model_that_does_nothing_else(warm):
    assert "chat" in warm("chat and transcription", "has no decoder").kinds
    with pytest.raises(ToolError, match="--extra audio"):
        warm("transcription", "has no decoder")
