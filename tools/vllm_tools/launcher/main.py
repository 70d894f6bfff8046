"""The `vllm` and `vllm-entrypoint` commands of an image."""

import os
import shutil
import sys
from contextlib import suppress
from typing import NoReturn

from vllm_tools import facts
from vllm_tools.errors import ToolError
from vllm_tools.launcher import arguments, caches, check_storage, checks, init, recovery
from vllm_tools.launcher.findings import Finding, Start
from vllm_tools.launcher.system import System

VLLM = "/opt/venv/bin/vllm"
MODEL_INFOS = "/opt/vllm-images/modelinfos"
SKIP_VARIABLE = "SKIP_STARTUP_CHECKS"
REFUSED = os.EX_CONFIG
# What vLLM gets on top of its --shutdown-timeout, so that a plain stop is over within 5 s.
STOP_SECONDS = 3.5


def entrypoint(words: list[str]) -> NoReturn:
    command = command_for(words)
    if command[0] == "vllm":
        vllm(command[1:])
    _prepare()
    _run(command, grace=None)


def command_for(words: list[str]) -> list[str]:
    """A program runs as it is. Anything else is the arguments of `vllm serve`, as in the official image."""
    first = words[0] if words else ""
    is_model = os.path.isdir(first) or first.endswith(".gguf")
    if first == "vllm" or (not is_model and shutil.which(first)):
        return words
    return ["vllm", "serve", *words]


def vllm(words: list[str]) -> NoReturn:
    _prepare()
    grace = None
    if words[:1] == ["serve"]:
        options = arguments.parse(words[1:])
        grace = options.number("shutdown-timeout", 0) + STOP_SECONDS
        if "help" not in options:
            if start := _start(options):
                _report(checks.run(start))
            _ready_cache()
    elif words[:1] in (["bench"], ["run-batch"]) and (start := _start(arguments.Options())):
        _report([finding._replace(fatal=False) for finding in check_storage.model_cache(start)])
    _run([VLLM, *words], grace)


def _prepare() -> None:
    caches.configure()
    with suppress(OSError):
        os.makedirs(os.environ["HOME"], 0o700, exist_ok=True)
    if "://" in os.environ.get("VLLM_PORT", ""):
        _say(
            f"note: ignoring VLLM_PORT={os.environ.pop('VLLM_PORT')}, which Kubernetes sets for a Service "
            "named vllm. Set enableServiceLinks: false to be rid of it."
        )


def _start(options: arguments.Options) -> Start | None:
    """None when the checks are switched off or have nothing to go by."""
    if os.environ.get(SKIP_VARIABLE, "").lower() not in ("", "0", "false", "no"):
        return None
    try:
        image = facts.read_facts()
    except ToolError as error:
        _say(f"warning: skipping the start-up checks: {error}")
        return None
    return image and Start(image, options, os.environ, System(), os.getuid())


def _report(findings: list[Finding]) -> None:
    for finding in findings:
        print(finding, file=sys.stderr)
    if any(finding.fatal for finding in findings):
        _say(f"not starting. Set {SKIP_VARIABLE}=1 to try anyway.")
        sys.exit(REFUSED)


def _ready_cache() -> None:
    root = os.environ["VLLM_CACHE_ROOT"]
    # An unwritable cache has been reported, or the user chose not to know. The CUDA image ships no answers.
    with suppress(OSError):
        for path in recovery.claim(
            root, [f"{root}/torch_compile_cache", os.environ["TORCHINDUCTOR_CACHE_DIR"]]
        ):
            _say(f"note: removed {path}, which an interrupted compilation left unfinished.")
        link_missing(MODEL_INFOS, f"{root}/modelinfos")


def link_missing(shipped: str, cache: str) -> None:
    """Links, so that they follow the image. vLLM checks each answer's hash, and replaces a link that is stale."""
    names = os.listdir(shipped)
    os.makedirs(cache, exist_ok=True)
    for name in set(names).difference(os.listdir(cache)):
        with suppress(FileExistsError):  # Another server is starting too.
            os.symlink(f"{shipped}/{name}", f"{cache}/{name}")


def _run(command: list[str], grace: float | None) -> NoReturn:
    # Under another init (docker run --init) a server still needs the deadline.
    if os.getpid() == 1 or (grace is not None and os.getppid() == 1):
        sys.exit(init.supervise(command, grace))
    init.execute(command)


def _say(message: str) -> None:
    print(f"vllm-images: {message}", file=sys.stderr)
