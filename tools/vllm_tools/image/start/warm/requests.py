"""The requests that make a server compile what its usual clients would."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_tools.spec.errors import ToolError

TEXT = "A replica is warmed before it serves."
_PROMPT = {"prompt": TEXT, "max_tokens": 4}
_SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "presence_penalty": 0.1, "repetition_penalty": 1.1}
_SCHEMA = {"type": "object", "properties": {"ready": {"type": "boolean"}}, "required": ["ready"]}
_STRUCTURED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "state", "schema": _SCHEMA}}
}
_BATCH = [TEXT[:length] for length in range(len(TEXT), 0, -5)]
# Each has its route and body. Some functions are compiled once for one row, and once more for several.
REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "greedy": ("/v1/completions", _PROMPT | {"temperature": 0}),
    "sampled": ("/v1/completions", _PROMPT | _SAMPLED),
    "seeded": ("/v1/completions", _PROMPT | {"seed": 1}),
    "log-probabilities": ("/v1/completions", _PROMPT | {"logprobs": 5}),
    "batched": ("/v1/completions", _PROMPT | _SAMPLED | {"prompt": _BATCH, "logprobs": 5}),
    "structured": ("/v1/completions", _PROMPT | _STRUCTURED),
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 4}),
    "embeddings": ("/v1/embeddings", {"input": _BATCH}),
    "classification": ("/classify", {"input": _BATCH}),
    "reranking": ("/rerank", {"query": TEXT, "documents": _BATCH}),
}


def _post(uds: str, key: str, route: str, body: dict[str, Any]) -> bool:
    """False if the model does not offer this kind of request."""
    client = http.client.HTTPConnection("localhost")
    client.sock = socket.socket(socket.AF_UNIX)
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    try:
        client.sock.connect(uds)
        client.request("POST", route, json.dumps(body), headers)
        response = client.getresponse()
        status, answer = response.status, response.read(300).decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        status, answer = http.HTTPStatus.SERVICE_UNAVAILABLE, str(error)
    finally:
        client.close()
    if status >= http.HTTPStatus.INTERNAL_SERVER_ERROR and status != http.HTTPStatus.NOT_IMPLEMENTED:
        raise ToolError(
            f"a request to {route} failed: {answer}", "look for the first error in the server's log"
        )
    return status == http.HTTPStatus.OK


def exercise(uds: str, key: str) -> list[str]:
    """Send each request alone, and then all at once. Returns the names of those that the model answered."""
    answered = [name for name, request in REQUESTS.items() if _post(uds, key, *request)]
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        list(pool.map(lambda name: _post(uds, key, *REQUESTS[name]), answered))
    return answered or ["none, since the model takes no text"]
