"""Finds what a server's model does, and has a request for each task. `serve`, `warm` and `test` all use it."""

import json
import secrets
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tools.spec.errors import ToolError

QUESTION = "What is the capital of France?"
RELATED, UNRELATED = "Paris is the capital of France.", "Knead the dough until it feels smooth."
# Made with `flite -voice slt -t "The weather is good today."`. It has 16 kHz, so most models need no resampling.
RECORDING, SPOKEN_WORD = Path(__file__).with_name("speech.wav"), "weather"
# vLLM's words for a model that has no chat template, and for a recording that it has no library to read.
_NO_TEMPLATE, UNDECODED = "you must provide a chat template", "Invalid or unsupported audio file"
NO_DECODER = ToolError(
    "the image has no library that decodes audio, so the model cannot transcribe",
    'build it with --extra audio, or with extras = ["audio"] in the image file',
)


class Request(NamedTuple):
    kind: str
    route: str
    body: dict[str, Any]
    """With a `file`, which is a WAV file's path or content, it is a form. An empty one is sent as GET."""

    def but(self, **fields: Any) -> "Request":
        return self._replace(body=self.body | fields)

    def encoded(self) -> tuple[str, dict[str, str], bytes]:
        """The method, the headers and the content."""
        if not self.body:
            return "GET", {}, b""
        if "file" not in self.body:
            return "POST", {"Content-Type": "application/json"}, json.dumps(self.body).encode()
        boundary, form = secrets.token_hex(), b""
        for name, value in self.body.items():
            content = value.read_bytes() if isinstance(value, Path) else value
            head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'
            head += '; filename="speech.wav"\r\n\r\n' if name == "file" else f"\r\n\r\n{value}"
            form += head.encode() + (content if name == "file" else b"") + b"\r\n"
        headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        return "POST", headers, form + f"--{boundary}--\r\n".encode()


CHAT = Request(
    "chat", "/v1/chat/completions", {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
)
COMPLETION = Request(
    "completion", "/v1/completions", {"prompt": "The capital of France is", "temperature": 0}
)
TRANSCRIPTION = Request("transcription", "/v1/audio/transcriptions", {"file": RECORDING, "language": "en"})
EMBEDDING = Request("embedding", "/v1/embeddings", {"input": QUESTION})
RERANKING = Request("reranking", "/rerank", {"query": QUESTION, "documents": [UNRELATED, RELATED]})
CLASSIFICATION = Request("classification", "/classify", {"input": QUESTION})
POOLING = Request("pooling", "/pooling", {"input": QUESTION})
GENERATING = (CHAT, COMPLETION)

Send = Callable[[Request], tuple[int, str]]


def find(send: Send) -> list[Request]:
    """A request for each of the model's tasks, the main one first. vLLM has only those tasks' routes."""

    def offers(request: Request) -> bool:
        return send(request)[0] not in (HTTPStatus.NOT_FOUND, HTTPStatus.NOT_IMPLEMENTED)

    found = [task for task in (CHAT, TRANSCRIPTION) if offers(task._replace(body={}))]
    if (
        CHAT in found
        and _NO_TEMPLATE in send(Request("", "/tokenize", {"messages": CHAT.body["messages"]}))[1]
    ):
        found[0] = COMPLETION
    if found:
        return found
    # A pooling model also has the routes of tasks that it is not set to. Only a real request tells them apart.
    return next(([task] for task in (EMBEDDING, RERANKING, CLASSIFICATION, POOLING) if offers(task)), [])
