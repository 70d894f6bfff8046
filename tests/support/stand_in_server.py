"""The `vllm` command of the stand-in wheel. `vllm serve` speaks enough of the API to test ports and stopping.

It loads no model: a chat's answer names the stand-in and repeats the question.
Like vLLM, it binds its port first, shares that port with other servers, and listens only once it has "loaded",
which takes VLLM_STAND_IN_LOAD_SECONDS. It has a worker, and ends with status 0 when that dies.
Its own check of a key covers only /v1, and a --middleware may refuse any request.
VLLM_STAND_IN_TASK is a key of ROUTES, and gives it the routes that vLLM has for such a model.
VLLM_STAND_IN_FAULT plants a fault, such as `crashes`, `is mute`, `gives NaN` or `is constant`.
"""

import argparse
import asyncio
import email
import io
import json
import os
import pkgutil
import signal
import socket
import socketserver
import sys
import threading
import time
import wave
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

NAME = "stand-in vLLM"
FAULT = os.environ.get("VLLM_STAND_IN_FAULT")
TASK = os.environ.get("VLLM_STAND_IN_TASK", "chat")
_TEXT, _SPEECH = "/v1/chat/completions /v1/completions", "/v1/audio/transcriptions"
ROUTES = {
    **dict.fromkeys(("chat", "completion", "reasoning"), _TEXT),
    "transcription": _SPEECH,
    "chat and transcription": f"{_TEXT} {_SPEECH}",
    **dict.fromkeys(("embedding", "token embedding"), "/v1/embeddings /rerank /pooling"),
    "reranking": "/classify /rerank /pooling",
    "classification": "/classify /pooling",
    "pooling": "/v1/embeddings /pooling",
    "realtime": "",
}


def answer_to(question):
    return f"The {NAME} was asked: {question}"


def error(status, message):
    return status, {"error": {"message": message, "code": status}}


def stream(choices):
    events = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": {}}]
    if FAULT == "breaks off":
        events.append(error(500, "a planted error")[1])
    return "".join(f"data: {event}\n\n" for event in (*map(json.dumps, events), "[DONE]"))


def generate(request, question):
    if FAULT == "dies when asked":
        print("ValueError: a planted reason", *["and a long traceback"] * 300, sep="\n", flush=True)
        os._exit(1)
    time.sleep(1 if FAULT == "is slow" else 0)
    repeats = FAULT in ("gives NaN", "is constant", "is weak")
    is_mute = FAULT == "is mute" or (FAULT, request.get("model")) == ("has a mute adapter", "legal")
    text = "" if is_mute else "!" * 16 if repeats else answer_to(question)
    field = "reasoning" if TASK == "reasoning" else "content"

    def choice(key, text):
        return (
            {key: {"role": "assistant", "content": None, field: text}}
            if "messages" in request
            else {"text": text}
        )

    if request.get("stream") and FAULT != "does not stream":
        return 200, stream(choice("delta", letter) for letter in text)
    whole = choice("message", text)
    whole["finish_reason"] = "length" if TASK == "reasoning" and FAULT != "only reasons" else "stop"
    if request.get("logprobs"):
        if FAULT == "gives NaN":
            return error(400, "Out of range float values are not JSON compliant: nan")
        odds = [-2.0, -2.0 if FAULT == "is constant" else -1.0]
        steps = [{"logprob": each} for each in odds]
        whole["logprobs"] = {"content": steps} if "messages" in request else {"token_logprobs": odds}
        whole["logprobs"]["top_logprobs"] = [{"!": each} for each in odds]
    return 200, {"choices": [{"index": 0, **whole}]}


def transcribe(request):
    if FAULT == "has no decoder":
        return error(400, "Invalid or unsupported audio file.")
    with wave.open(io.BytesIO(request["file"])) as recording:
        is_silent = not any(recording.readframes(recording.getnframes()))
    heard = {
        None: "The weather is good today.",
        "is foreign": "Das Wetter.",
        "is mute": "",
        "gives NaN": "!" * 16,
    }
    text = "you" if is_silent else heard.get(FAULT, "you")
    return 200, stream([{"delta": {"content": text}}]) if request.get("stream") else {"text": text}


def vector(text):
    """Texts that share words are near each other."""
    words = str(text).lower().strip("?.").split()
    counts = [float(sum(zlib.crc32(word.encode()) % 64 == place for word in words)) for place in range(64)]
    broken = {
        "is mute": [],
        "gives NaN": [*counts[1:], None],
        "is constant": [0.5] * 64,
        "is nearly constant": [0.5 + count / 10_000 for count in counts],
        "gives zeros": [count * ("paris" in words) for count in counts],
        "ranks wrongly": [3.0 * words.count("paris") + words.count("dough"), 1.0],
    }
    return broken.get(FAULT, counts)


def pool(route, request):
    if route == "/rerank":
        scores = [len(set(request["query"].split()) & set(each.split())) for each in request["documents"]]
        wrong = {"gives NaN": [None, 1], "is constant": [1, 1], "ranks wrongly": scores[::-1], "is mute": []}
        ranked = reversed(list(enumerate(wrong.get(FAULT, scores))))
        return 200, {"results": [{"index": index, "relevance_score": score} for index, score in ranked]}
    if (route, TASK) == ("/v1/embeddings", "pooling"):
        return error(501, "The model does not support Embeddings API")
    texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
    field = {"/v1/embeddings": "embedding", "/classify": "probs", "/pooling": "data"}[route]
    by_token = TASK in ("token embedding", "pooling")
    return 200, {"data": [{field: [vector(text)] * 2 if by_token else vector(text)} for text in texts]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, reply = self.reply()
        body = b"" if reply is None else (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def is_refused(self):
        key = self.server.key
        if key and self.path.startswith("/v1/") and self.headers["Authorization"] != f"Bearer {key}":
            return True
        scope = {"type": "http", "method": self.command, "path": self.path, "app": self.server}
        scope["headers"] = [(name.lower().encode(), value.encode()) for name, value in self.headers.items()]
        sent = []

        async def app(*_):
            pass

        async def send(message):
            sent.append(message)

        for middleware in self.server.middleware:
            asyncio.run(middleware(app)(scope, None, send))
        return bool(sent)

    def read_request(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get_content_type() != "multipart/form-data":
            return json.loads(content or "{}")
        form = email.message_from_bytes(
            f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + content
        )
        fields = {part.get_param("name", header="Content-Disposition"): part for part in form.get_payload()}
        return {name: part.get_payload(decode=bool(part.get_filename())) for name, part in fields.items()}

    def reply(self):
        model, request = self.server.model, self.read_request()
        if self.is_refused():
            return 401, {"error": "Unauthorized"}
        adapters = ["legal"] if FAULT in ("has an adapter", "has a mute adapter") else []
        if request.get("model", model) not in (model, *adapters):
            return error(404, f"This server has no model {request['model']}.")
        text = request["messages"][-1]["content"] if "messages" in request else request.get("prompt", "")
        if "messages" in request and TASK == "completion":
            return error(400, "There is no default, so you must provide a chat template.")
        if "messages" in request and FAULT == "has a broken template":
            return error(400, "a planted error in the template")
        match self.command, self.path:
            case "GET", "/health":
                return 200, None
            case "GET", "/v1/models":
                children = [{"id": name, "object": "model", "parent": model} for name in adapters]
                return 200, {"object": "list", "data": [{"id": model, "object": "model"}, *children]}
            case "POST", "/tokenize":
                return 200, {"count": len(text.encode()), "tokens": list(text.encode())}
            case _, path if path not in ROUTES[TASK].split():
                return 404, {"detail": "Not Found"}
            case "GET", _:
                return 405, {"detail": "Method Not Allowed"}
            case _, path if path in _TEXT.split():
                return generate(request, text)
        return transcribe(request) if self.path == _SPEECH else pool(self.path, request)


class Server(ThreadingHTTPServer):
    allow_reuse_port = True

    def __init__(self, options):
        self.address_family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        if options.uds:
            self.address_family, self.allow_reuse_port = socket.AF_UNIX, False
        self.model, self.key = options.served_model_name or options.model, options.api_key
        self.state = SimpleNamespace(args=SimpleNamespace(api_key=[self.key]))
        self.middleware = [pkgutil.resolve_name(name) for name in options.middleware]
        super().__init__(options.uds or (options.host, options.port), Handler)

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)

    def get_request(self):
        return self.socket.accept()[0], ("client", 0)

    def server_activate(self):
        time.sleep(float(os.environ.get("VLLM_STAND_IN_LOAD_SECONDS", 1)))
        super().server_activate()


def start_worker():
    """The worker ends with the server, when its pipe closes."""
    reading, writing = os.pipe()
    if not (worker := os.fork()):
        os.close(writing)
        with open("/proc/self/comm", "w") as name:
            name.write("VLLM::Worker")
        os.read(reading, 1)
        os._exit(0)
    threading.Thread(target=lambda: (os.waitpid(worker, 0), os._exit(0)), daemon=True).start()


def compile_once():
    path = os.path.join(os.environ.get("VLLM_CACHE_ROOT", "/tmp"), "stand-in-kernel")
    print(f"The {NAME} {'found' if os.path.exists(path) else 'compiled'} its kernel.", flush=True)
    with suppress(OSError), open(path, "w") as kernel:
        kernel.write("compiled")


def main():
    if sys.argv[1:2] != ["serve"]:
        print(NAME)
        return
    if FAULT == "crashes":
        sys.exit("a planted crash")
    signal.signal(signal.SIGTERM, signal.SIG_IGN if FAULT == "ignores SIGTERM" else lambda *_: sys.exit(0))
    start_worker()
    compile_once()
    parser = argparse.ArgumentParser("vllm serve", allow_abbrev=False)
    parser.add_argument("--model", default="stand-in")
    parser.add_argument("--served-model-name")
    parser.add_argument("--host", default="")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--uds")
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
    parser.add_argument("--middleware", action="append", default=[])
    words = sys.argv[2:]
    if words and not words[0].startswith("-"):
        words.insert(0, "--model")
    with Server(parser.parse_known_args(words)[0]) as server:
        print(f"The {NAME} is serving {server.model} on {server.server_address}.", flush=True)
        server.serve_forever()
