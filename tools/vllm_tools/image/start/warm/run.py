"""One server's life, from empty cache folders to the files of the new layer."""

import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

from vllm_tools.image.start import arguments, code_key, health, image_model, warm_caches
from vllm_tools.image.start.caches import PRIVATE_FOLDERS
from vllm_tools.image.start.system import System
from vllm_tools.image.start.warm import CACHES, LAYER, STORE, layer, requests
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.secrets import secret_values

_SOCKET = "/tmp/vllm-images-warm.sock"


def main(words: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    private = secret_values(os.environ, words)
    code = code_key.compute(sys.path, System())
    key = secrets.token_hex()
    os.environ.update({variable: f"{CACHES}/{name}" for variable, name in PRIVATE_FOLDERS.items()})
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    own = ["--uds", _SOCKET, "--api-key", key]
    server = subprocess.Popen(
        ["vllm", "serve", *arguments.without(words, [*arguments.LISTENING, "api-key"]), *own]
    )
    try:
        while not health.probe(arguments.Options(uds=_SOCKET))[0]:
            if server.poll() is not None:
                raise ToolError(
                    "the server stopped before it was ready", "look for the first error in its log"
                )
            time.sleep(0.5)
        answered = requests.exercise(_SOCKET, key)
    finally:
        server.terminate()
        server.wait()
    print(f"vllm-images: warmed with these requests: {', '.join(answered)}.")
    served = image_model.apply(["serve", *words], words, os.environ)[1]
    folder, hardware = warm_caches.hardware(System())
    added = Path(LAYER, folder, code)
    layer.gather(Path(CACHES), Path(STORE, folder, code), added, [*private, key, requests.TEXT])
    layer.record(added, hardware, warm_caches.settings(served, os.environ))
