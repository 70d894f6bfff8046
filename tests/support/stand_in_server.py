"""The `vllm` command of the stand-in wheel. `vllm serve` speaks enough of the API to test ports and stopping.

It loads no model: a chat's answer names the stand-in and repeats the question.
Like vLLM, it binds its port first, shares that port with other servers, and listens only once it has "loaded",
which takes VLLM_STAND_IN_LOAD_SECONDS. It has a worker, and ends with status 0 when that dies.
Its own check of a key covers only /v1, and a --middleware may refuse any request.
VLLM_STAND_IN_FAULT plants a fault: `crashes`, `is mute`, `does not stream` or `ignores SIGTERM`.
"""

import argparse
import asyncio
import json
import os
import pkgutil
import signal
import socket
import socketserver
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

NAME = "stand-in vLLM"
FAULT = os.environ.get("VLLM_STAND_IN_FAULT")


def answer_to(question):
    return f"The {NAME} was asked: {question}"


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

    def reply(self):
        model = self.server.model
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if self.is_refused():
            return 401, {"error": "Unauthorized"}
        if request.get("model", model) != model:
            return 404, {"error": {"message": f"This server has no model {request['model']}.", "code": 404}}
        text = request["messages"][-1]["content"] if "messages" in request else request.get("prompt", "")
        match self.command, self.path:
            case "GET", "/health":
                return 200, None
            case "GET", "/v1/models":
                return 200, {"object": "list", "data": [{"id": model, "object": "model"}]}
            case "POST", "/tokenize":
                return 200, {"count": len(text.encode()), "tokens": list(text.encode())}
            case "POST", "/v1/chat/completions" if request.get("stream") and FAULT != "does not stream":
                events = [json.dumps({"choices": [{"delta": {"content": each}}]}) for each in answer_to(text)]
                return 200, "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
            case "POST", "/v1/chat/completions":
                message = {"role": "assistant", "content": "" if FAULT == "is mute" else answer_to(text)}
                choice = {"index": 0, "message": message, "finish_reason": "stop"}
                return 200, {"object": "chat.completion", "model": model, "choices": [choice]}
        return 404, {"detail": "Not Found"}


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
