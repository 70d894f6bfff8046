"""The requests that make a server compile what its usual clients would."""

import http.client
import json
import random
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_tools.common import tasks
from vllm_tools.common.tasks import Request
from vllm_tools.spec.errors import ToolError

TEXT = "A replica is warmed before it serves."
_PROMPT = {"prompt": TEXT, "max_tokens": 4}
_SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "presence_penalty": 0.1, "repetition_penalty": 1.1}
_SCHEMA = {"type": "object", "properties": {"ready": {"type": "boolean"}}, "required": ["ready"]}
_STRUCTURED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "state", "schema": _SCHEMA}}
}
_BATCH = [TEXT[:length] for length in range(len(TEXT), 0, -5)]
_COMPLETIONS = tasks.COMPLETION.route
_COMPARED = {"temperature": 0, "logprobs": 5, "ignore_eos": True, "return_tokens_as_token_ids": True}
# A GPU's kernels are compiled for ranges of lengths, and anew if 16 divides the length or a count of its blocks.
# Around each power of two, these give an even and an odd length for each such count of an mxfp4 model.
_OFFSETS = (-48, -47, -1, 0, 8, 9, 16, 32, 33)
_LENGTHS = [(1 << power) + offset for power in range(6, 14) for offset in _OFFSETS]
# On a CPU one kernel takes every length, and a long prompt takes minutes.
_LONGEST_ON_A_CPU = 17


def _generating(task: Request) -> Iterator[Request]:
    yield Request("greedy", _COMPLETIONS, _PROMPT | _COMPARED)
    yield Request("greedy", _COMPLETIONS, _PROMPT | {"temperature": 0})
    yield Request("sampled", _COMPLETIONS, _PROMPT | _SAMPLED)
    yield Request("seeded", _COMPLETIONS, _PROMPT | {"seed": 1})
    # This takes the way of every batch that mixes greedy and sampled requests.
    yield Request("seeded", _COMPLETIONS, _PROMPT | _SAMPLED | {"seed": 1})
    for number in (0, 1, 3, 5, 10, 20):  # Each power of two has a kernel.
        yield Request("log-probabilities", _COMPLETIONS, _PROMPT | {"logprobs": number})
    yield Request("structured", _COMPLETIONS, _PROMPT | _STRUCTURED)
    if task == tasks.CHAT:
        yield Request("chat", task.route, {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 4})


def _given(task: Request, kind: str, texts: list[Any]) -> Request:
    """The task's request for these texts, or lists of tokens."""
    if task in tasks.GENERATING:
        return Request(kind, _COMPLETIONS, _PROMPT | {"prompt": texts})
    if task == tasks.RERANKING:  # It takes no tokens. A letter stands for each.
        documents = [text if isinstance(text, str) else " a" * len(text) for text in texts]
        return Request(kind, task.route, {"query": "a", "documents": documents})
    return Request(kind, task.route, {"input": texts})


def single(task: Request, device: str) -> Iterator[Request]:
    """Sent in turn, these make every server run the same batches."""
    if task == tasks.TRANSCRIPTION:
        yield task.but(max_completion_tokens=4)
        return
    generates = task in tasks.GENERATING
    yield from _generating(task) if generates else [_given(task, task.kind, [TEXT])]
    for length in _LENGTHS:
        if device != "cpu" or length <= _LONGEST_ON_A_CPU:
            tokens = random.Random(length).choices(range(10, 100), k=length)
            yield _given(task, "long", [tokens]).but(**(_COMPARED if generates else {}))


def _adapted(task: Request, device: str, adapters: Sequence[str]) -> Iterator[Request]:
    """A request for each LoRA adapter. They share their kernels, so only the first gets every length."""
    first, *others = single(task, device)
    for name in adapters:
        for request in (first, *(each for each in others if each.kind == "long" and name == adapters[0])):
            yield request.but(model=name)._replace(kind="adapters")


def batched(task: Request) -> Iterator[Request]:
    """Some functions are compiled once for one row, and once more for several."""
    if task in tasks.GENERATING:
        yield _given(task, "batched", _BATCH).but(**_SAMPLED, logprobs=5)
    elif task != tasks.TRANSCRIPTION:
        yield _given(task, "batched", _BATCH)


def send(uds: str, key: str, request: Request) -> tuple[int, str]:
    client = http.client.HTTPConnection("localhost")
    client.sock = socket.socket(socket.AF_UNIX)
    method, headers, content = request.encoded()
    try:
        client.sock.connect(uds)
        client.request(method, request.route, content, headers | {"Authorization": f"Bearer {key}"})
        response = client.getresponse()
        status, answer = response.status, response.read().decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        status, answer = http.HTTPStatus.SERVICE_UNAVAILABLE, str(error)
    finally:
        client.close()
    if status >= http.HTTPStatus.INTERNAL_SERVER_ERROR and status != http.HTTPStatus.NOT_IMPLEMENTED:
        raise ToolError(
            f"a request to {request.route} failed: {answer[:300]}",
            "look for the first error in the server's log",
        )
    return status, answer


def answered(
    send: tasks.Send, device: str, with_batches: bool, adapters: Sequence[str] = ()
) -> Iterator[tuple[str, Any]]:
    """The kind of each request that the server takes, and what every server must answer alike, if anything."""
    found = tasks.find(send)
    for task in found:
        for request in (
            *single(task, device),
            *_adapted(task, device, adapters),
            *(batched(task) if with_batches else ()),
        ):
            status, answer = send(request)
            if status == http.HTTPStatus.OK:
                yield (
                    request.kind,
                    None if request.kind == "batched" else _compared(request, json.loads(answer)),
                )
            elif task == found[0] and tasks.UNDECODED in answer:
                raise tasks.NO_DECODER


def _compared(request: Request, answer: Any) -> Any:
    """The likeliest tokens of each step, the words, or the numbers. None for a sampled answer."""
    if _COMPARED.items() <= request.body.items():
        return answer["choices"][0]["logprobs"]["top_logprobs"]
    if "text" in answer:
        return answer["text"].split()
    if "results" in answer:
        return [answer["results"][0]["relevance_score"]]
    first = answer.get("data", [{}])[0]
    return first.get("embedding") or first.get("probs") or first.get("data")
