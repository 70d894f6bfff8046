"""A real cosign with a new key. It can reach only loopback, and whatever else it asks for is recorded."""

import json
import os
import shlex
import socketserver
import subprocess
import threading
from base64 import b64decode
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.command import succeeds

PASSWORD = "the key's password"


@dataclass
class Signer:
    folder: Path
    asked: list

    @property
    def key(self):
        return self.folder / "cosign.key"

    @property
    def environment(self):
        return {"PATH": f"{self.folder}:{os.environ['PATH']}", "COSIGN_PASSWORD": PASSWORD}

    def confine(self, program):
        """Put the program on the signer's PATH. Go's programs use a proxy for every host but loopback."""
        wrapper = self.folder / program.name
        wrapper.write_text(
            f'#!/bin/sh\n. {shlex.quote(str(self.folder))}/proxy\nexec {shlex.quote(str(program))} "$@"\n'
        )
        wrapper.chmod(0o755)

    def run(self, *command, env=None):
        environment = os.environ | (env or {}) | self.environment
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)

    def verify(self, image, *command, env=None):
        options = ["--key=cosign.pub", "--insecure-ignore-tlog"]
        return self.run("cosign", *(command or ["verify"]), *options, image, env=env)

    def attested(self, image, kind, env=None):
        """Each statement of that type which the key has signed."""
        succeeds(done := self.verify(image, "verify-attestation", f"--type={kind}", env=env))
        return [json.loads(b64decode(json.loads(line)["payload"])) for line in done.stdout.splitlines()]


@contextmanager
def signer(folder, program):
    made = Signer(folder, [])

    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            made.asked.append(self.rfile.readline().decode().strip())
            self.wfile.write(b"HTTP/1.0 403 Forbidden\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Refuse) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        try:
            address = f"http://127.0.0.1:{proxy.server_address[1]}"
            variables = (
                f"HTTPS_PROXY={address} HTTP_PROXY={address} TUF_ROOT={shlex.quote(str(folder / 'tuf'))}"
            )
            (folder / "proxy").write_text(f"unset NO_PROXY no_proxy\nexport {variables}\n")
            made.confine(program)
            succeeds(made.run("cosign", "generate-key-pair"))
            yield made
        finally:
            proxy.shutdown()
