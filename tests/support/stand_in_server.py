"""The `vllm` command of the stand-in wheel. `vllm serve` speaks enough of the API to test ports and stopping.

It loads no model: a chat's answer names the stand-in and repeats the question.
Like vLLM, it binds its port first, shares that port with other servers, and listens only once it has "loaded",
which takes VLLM_STAND_IN_LOAD_SECONDS.
"""

import argparse
import json
import os
import signal
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME = "stand-in vLLM"


def answer_to(question):
    return f"The {NAME} was asked: {question}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, reply = self.reply()
        body = b"" if reply is None else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def reply(self):
        model, key = self.server.model, self.server.key
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if key and self.path.startswith("/v1/") and self.headers["Authorization"] != f"Bearer {key}":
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
            case "POST", "/v1/chat/completions":
                message = {"role": "assistant", "content": answer_to(text)}
                choice = {"index": 0, "message": message, "finish_reason": "stop"}
                return 200, {"object": "chat.completion", "model": model, "choices": [choice]}
        return 404, {"detail": "Not Found"}


class Server(ThreadingHTTPServer):
    allow_reuse_port = True

    def __init__(self, options):
        self.address_family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        self.model, self.key = options.served_model_name or options.model, options.api_key
        super().__init__((options.host, options.port), Handler)

    def server_activate(self):
        time.sleep(float(os.environ.get("VLLM_STAND_IN_LOAD_SECONDS", 1)))
        super().server_activate()


def main():
    if sys.argv[1:2] != ["serve"]:
        print(NAME)
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    parser = argparse.ArgumentParser("vllm serve", allow_abbrev=False)
    parser.add_argument("--model", default="stand-in")
    parser.add_argument("--served-model-name")
    parser.add_argument("--host", default="")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api-key", default=os.environ.get("VLLM_API_KEY"))
    words = sys.argv[2:]
    if words and not words[0].startswith("-"):
        words.insert(0, "--model")
    with Server(parser.parse_known_args(words)[0]) as server:
        print(f"The {NAME} is serving {server.model} on port {server.server_port}.", flush=True)
        server.serve_forever()
