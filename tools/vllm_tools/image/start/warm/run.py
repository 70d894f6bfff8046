"""One server's life: from empty cache folders to the files of the new layer, or from that layer to its proof."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from vllm_tools.image.start import arguments, code_key, fast, health, image_adapters, image_model, warm_caches
from vllm_tools.image.start.caches import PRIVATE_FOLDERS, cpu_key
from vllm_tools.image.start.system import System
from vllm_tools.image.start.warm import CACHES, LAYER, PROVE, RESULT, STORE, layer, requests
from vllm_tools.image.start.warm.report import Report
from vllm_tools.spec import facts
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.secrets import secret_values

_SOCKET = "/tmp/vllm-images-warm.sock"
_PROOF_CACHES = "/tmp/vllm-images-proof"


@contextmanager
def _serving(words: list[str], key: str) -> Iterator[float]:
    """Yields the seconds that the start took. Of the log, only the launcher's lines are shown unless it fails."""
    command = ["vllm", "serve", *arguments.without(words, [*arguments.LISTENING, "api-key"])]
    started, failed = time.monotonic(), True
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        server = subprocess.Popen([*command, "--uds", _SOCKET, "--api-key", key], stdout=log, stderr=log)
        try:
            while not health.probe(arguments.Options(uds=_SOCKET))[0]:
                if server.poll() is not None:
                    raise ToolError(
                        "the server stopped before it was ready", "look for the first error in its log"
                    )
                time.sleep(0.1)
            yield time.monotonic() - started
            failed = False
        finally:
            server.terminate()
            server.wait()
            log.seek(0)
            sys.stdout.writelines(
                line for line in log if failed or "vllm-images: " in line or line.startswith("  Fix: ")
            )


def main(words: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    proving = words[:1] == [PROVE]
    words, caches = (words[1:], _PROOF_CACHES) if proving else (words, CACHES)
    private = secret_values(os.environ, words)
    system, image, key = System(), facts.read_facts(), secrets.token_hex()
    code, cpu = code_key.compute(sys.path, system), cpu_key(system)
    folder, hardware = warm_caches.hardware(system)
    os.environ.update({variable: f"{caches}/{name}" for variable, name in PRIVATE_FOLDERS.items()})
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault(fast.VARIABLE, "1")  # As in the warmed image. It changes what is saved.
    with _serving(words, key) as seconds:
        served = image_model.apply(["serve", *words], words, os.environ)[1]
        send, device = partial(requests.send, _SOCKET, key), image.device if image else "cpu"
        answered = list(requests.answered(send, device, not proving, list(image_adapters.given(served))))
    stored, compiled = Path(STORE, folder, code), []
    if proving:  # Nothing may be written to the folder that the image was warmed in, either.
        compiled = [name for each in (caches, CACHES) for name in layer.compiled(Path(each), cpu, stored)]
    else:
        added = Path(RESULT, LAYER, folder, code)
        layer.gather(Path(CACHES), cpu, stored, added, [*private, key, requests.TEXT])
        layer.record(added, hardware, warm_caches.settings(served, os.environ))
    kinds = list(dict.fromkeys(kind for kind, _ in answered))
    Report(hardware, seconds, kinds, [answer for _, answer in answered if answer], compiled).write(
        Path(RESULT)
    )
