"""The requests that make a server compile what its usual clients would."""

import http.client
import json
import random
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm_tools.spec.errors import ToolError

TEXT = "A replica is warmed before it serves."
_PROMPT = {"prompt": TEXT, "max_tokens": 4}
_SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "presence_penalty": 0.1, "repetition_penalty": 1.1}
_SCHEMA = {"type": "object", "properties": {"ready": {"type": "boolean"}}, "required": ["ready"]}
_STRUCTURED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "state", "schema": _SCHEMA}}
}
_BATCH = [TEXT[:length] for length in range(len(TEXT), 0, -5)]
_COMPLETIONS = "/v1/completions"
_COMPARED = {"temperature": 0, "logprobs": 5, "ignore_eos": True, "return_tokens_as_token_ids": True}
# A GPU's kernels are compiled for ranges of lengths, and anew if 16 divides the length or a count of its blocks.
_LENGTHS = [
    *(16, 25),
    *(
        length
        for base in (1 << power for power in range(6, 14))
        for length in (base - 57, base - 1, base, *(base * 3 // 2 + more for more in (1, 7, 16)))
    ),
]
# On a CPU one kernel takes every length, and a long prompt takes minutes.
_LONGEST_ON_A_CPU = 25


class Request(NamedTuple):
    kind: str
    route: str
    body: dict[str, Any]


def single(device: str) -> Iterator[Request]:
    """Sent in turn, these make every server run the same batches."""
    yield Request("greedy", _COMPLETIONS, _PROMPT | _COMPARED)
    yield Request("greedy", _COMPLETIONS, _PROMPT | {"temperature": 0})
    yield Request("sampled", _COMPLETIONS, _PROMPT | _SAMPLED)
    yield Request("seeded", _COMPLETIONS, _PROMPT | {"seed": 1})
    for number in (0, 1, 3, 5, 10, 20):  # Each power of two has a kernel.
        yield Request("log-probabilities", _COMPLETIONS, _PROMPT | {"logprobs": number})
    yield Request("structured", _COMPLETIONS, _PROMPT | _STRUCTURED)
    yield Request(
        "chat", "/v1/chat/completions", {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 4}
    )
    yield Request("embeddings", "/v1/embeddings", {"input": TEXT})
    yield Request("classification", "/classify", {"input": TEXT})
    for length in _LENGTHS:
        if device != "cpu" or length <= _LONGEST_ON_A_CPU:
            tokens = random.Random(length).choices(range(10, 100), k=length)
            yield Request("long", _COMPLETIONS, _PROMPT | _COMPARED | {"prompt": tokens})
            yield Request("long", "/v1/embeddings", {"input": tokens})


# Some functions are compiled once for one row, and once more for several.
BATCHES = (
    Request("batched", _COMPLETIONS, _PROMPT | _SAMPLED | {"prompt": _BATCH, "logprobs": 5}),
    Request("batched", "/v1/embeddings", {"input": _BATCH}),
    Request("batched", "/classify", {"input": _BATCH}),
    Request("reranking", "/rerank", {"query": TEXT, "documents": _BATCH}),
)


def post(uds: str, key: str, request: Request) -> Any:
    """The answer, or None if the model does not offer this kind of request."""
    client = http.client.HTTPConnection("localhost")
    client.sock = socket.socket(socket.AF_UNIX)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    try:
        client.sock.connect(uds)
        client.request("POST", request.route, json.dumps(request.body), headers)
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
    return json.loads(answer) if status == http.HTTPStatus.OK else None


def numbers(request: Request, answer: Any) -> Any:
    """What every server must give alike: the likeliest tokens of each step, or a vector. None for a sampled answer."""
    if _COMPARED.items() <= request.body.items():
        return answer["choices"][0]["logprobs"]["top_logprobs"]
    first = answer.get("data", [{}])[0]
    return first.get("embedding") or first.get("probs")
