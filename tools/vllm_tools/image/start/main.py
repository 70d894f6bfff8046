"""The `vllm` and `vllm-entrypoint` commands of an image."""

import json
import os
import re
import shutil
import sys
from contextlib import suppress
from typing import NoReturn

from vllm_tools.common.gpu import environment as gpu_environment
from vllm_tools.image.start import (
    api_key,
    arguments,
    caches,
    check_mounts,
    check_storage,
    checks,
    code_caches,
    commands,
    crash,
    fast_start,
    hosting,
    image_model,
    init,
    on_top,
    recovery,
    warm_caches,
)
from vllm_tools.image.start.findings import Start, message, problem
from vllm_tools.image.start.system import EXAMPLES, VENV, System, switched_on
from vllm_tools.spec import facts
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.findings import Finding

VLLM = f"{VENV}/bin/vllm"
MODEL_INFOS = "/opt/vllm-images/modelinfos"
SKIP_VARIABLE = "SKIP_STARTUP_CHECKS"
REFUSED = os.EX_CONFIG
# What vLLM gets by default on top of its --shutdown-timeout, so that a plain stop is over within 5 s.
STOP_SECONDS = 3.5
# Ray installs a program named `serve`, which has these commands.
_RAY_SERVE = ("build", "config", "deploy", "run", "shutdown", "start", "status")


def entrypoint(words: list[str]) -> NoReturn:
    command = command_for(words)
    if command[0] == "vllm":
        vllm(command[1:])
    _prepare()
    folder = os.path.dirname(os.path.dirname(os.path.abspath(shutil.which(command[0]) or "/")))
    if (served := commands.python_server(command)) is not None and on_top.has_our_vllm(folder):
        if folder != VENV:
            os.environ["VIRTUAL_ENV"] = folder
        _serve([*(on_top.enter() or command[:1]), *command[1:]], served)
    _run(command)


def command_for(words: list[str]) -> list[str]:
    """A program runs as it is. Anything else is the arguments of `vllm serve`, as in the official image."""
    first = words[0] if words else ""
    if first == "serve" and not (words[1:] and words[1] in _RAY_SERVE and shutil.which(first)):
        return ["vllm", *words]
    is_model = os.path.isdir(first) or first.endswith(".gguf")
    if first == "vllm" or (not is_model and shutil.which(first)):
        return words
    return ["vllm", "serve", *words]


def vllm(words: list[str]) -> NoReturn:
    command = [*on_top.enter(), VLLM, *words]
    _prepare()
    if (served := commands.server_arguments(VLLM, words)) is not None:
        _serve(command, served)
    if words[:1] in (["bench"], ["run-batch"]):
        path = _enter_caches(command)
        if start := _start(arguments.Options()):
            slower = [finding._replace(status="warning") for finding in check_storage.model_cache(start)]
            _report([*slower, *check_mounts.misplaced_modules(start._replace(import_path=tuple(path)))])
    _run(command)


def _serve(command: list[str], words: list[str]) -> NoReturn:
    """Check the container, then run `command`, a server that was given `words`, and watch how it ends."""
    try:
        added = hosting.added_arguments(command, words, os.environ, _say)
        command, words = image_model.apply([*command, *added], [*words, *added], os.environ)
        command = api_key.enforce(command, words, os.environ)
    except ToolError as error:  # SKIP_STARTUP_CHECKS does not lift these refusals.
        _refuse(f"{error.cause}.", f"{error.fix}.")
    command = list(map(_find_example, command))
    options = arguments.parse(words)
    listening = {name: options[name] for name in arguments.LISTENING if name in options}
    os.environ[commands.LAUNCHED] = json.dumps(listening)
    if "help" in options or commands.only_renders(command):
        _run(command)
    grace = options.number("shutdown-timeout", 0) + _stop_seconds()
    path = _enter_caches(command)
    if start := _start(options):
        start = start._replace(model=arguments.model(words, options), import_path=tuple(path))
        _report(checks.run(start))
    _ready_cache()
    system = System()
    for note in warm_caches.use(words, os.environ, system):
        _say(f"note: {note}")
    command = fast_start.command(command, options, os.environ)
    earlier_kills = system.memory_kills()

    def crashed(status: int) -> int:
        status, finding = crash.explain(status, system.memory_kills() - earlier_kills, system, os.environ)
        # A download or a compilation may have filled a volume since the start.
        _show(*(check_storage.free_space(start) if start else ()), finding)
        return status

    # The deadline kills only the API server, so it applies where the container's end takes the workers along.
    ends_container = 1 in (os.getpid(), os.getppid())
    sys.exit(init.supervise(command, grace if ends_container else None, crashed))


def _find_example(word: str) -> str:
    """vLLM's docs name files as examples/NAME. A volume can hide that link, and Apptainer starts elsewhere."""
    found = re.fullmatch(r"(--[\w-]+=)?((?:\./|/workspace/)?examples/(.+))", word)
    if found and not os.path.lexists(found[2]) and os.path.isfile(ours := f"{EXAMPLES}/{found[3]}"):
        return (found[1] or "") + ours
    return word


def _enter_caches(command: list[str]) -> list[str]:
    """Choose the compile caches for the code that `command` would run. Returns what it adds to the import path."""
    python = ["python", *command] if command[0] == VLLM else command
    path = commands.import_path(
        python, os.environ.get("PYTHONPATH", ""), bool(os.environ.get("PYTHONSAFEPATH"))
    )
    code_caches.enter([*path, *sys.path])
    return path


def _stop_seconds() -> float:
    value = os.environ.get(init.STOP_VARIABLE, "").strip() or str(STOP_SECONDS)
    if not re.fullmatch(r"\d{1,6}(\.\d+)?s?", value):
        cause = f"{init.STOP_VARIABLE} is {value!r}, which is not a number of seconds."
        _refuse(cause, "set it to a number such as 30, or unset it.")
    return float(value.removesuffix("s"))


def _prepare() -> None:
    caches.configure()
    os.environ.update(gpu_environment.variables(os.environ, System()))
    with suppress(OSError):
        os.makedirs(os.environ["HOME"], 0o700, exist_ok=True)
    if "://" in os.environ.get("VLLM_PORT", ""):
        _say(
            f"note: ignoring VLLM_PORT={os.environ.pop('VLLM_PORT')}, which Kubernetes sets for a Service "
            "named vllm. Set enableServiceLinks: false to be rid of it."
        )


def _start(options: arguments.Options) -> Start | None:
    """None when the checks are switched off or have nothing to go by."""
    if switched_on(os.environ.get(SKIP_VARIABLE, "")):
        return None
    try:
        image = facts.read_facts()
    except ToolError as error:
        _report([problem(f"The start-up checks cannot run: {error.cause}.", f"{error.fix}.", fatal=True)])
        return None
    return image and Start(image, options, os.environ, System(), os.getuid())


def _show(*findings: Finding) -> None:
    for finding in findings:
        print(message(finding), file=sys.stderr)


def _refuse(cause: str, fix: str) -> NoReturn:
    _show(problem(cause, fix, fatal=True))
    sys.exit(REFUSED)


def _report(findings: list[Finding]) -> None:
    _show(*findings)
    if any(finding.status == "fault" for finding in findings):
        _say(f"not starting. Set {SKIP_VARIABLE}=1 to try anyway.")
        sys.exit(REFUSED)


def _ready_cache() -> None:
    root = os.environ["VLLM_CACHE_ROOT"]
    with suppress(OSError):  # The checks report an unwritable cache.
        for path in recovery.claim(
            root, [f"{root}/torch_compile_cache", os.environ["TORCHINDUCTOR_CACHE_DIR"]]
        ):
            _say(f"note: removed {path}, which an interrupted compilation left unfinished.")
        link_missing(MODEL_INFOS, f"{root}/modelinfos")


def link_missing(shipped: str, cache: str) -> None:
    """Use links, so that they follow the image. vLLM checks each file's hash and replaces a stale link."""
    names = os.listdir(shipped)
    os.makedirs(cache, exist_ok=True)
    for name in set(names).difference(os.listdir(cache)):
        with suppress(FileExistsError):  # Another server is starting too.
            os.symlink(f"{shipped}/{name}", f"{cache}/{name}")


def _run(command: list[str]) -> NoReturn:
    if os.getpid() == 1:
        sys.exit(init.supervise(command, grace=None))
    init.execute(command)


def _say(text: str) -> None:
    print(f"vllm-images: {text}", file=sys.stderr)
