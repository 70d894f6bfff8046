"""The arguments that a hosting service asks for without a command line: with PORT, or by SageMaker's contract."""

import os
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from vllm_tools.common import model
from vllm_tools.image.start import api_key, arguments, image_model, key_middleware
from vllm_tools.spec.errors import ToolError

SAGEMAKER_MODEL = "/opt/ml/model"
_PREFIX, _SAGEMAKER_PORT = "SM_VLLM_", "SAGEMAKER_BIND_TO_PORT"
# Kubernetes sets these, and SM_VLLM_PORT=tcp://..., for a Service whose name begins with sm-vllm.
_SERVICE_LINK = re.compile(r"\w*_(SERVICE_(HOST|PORT\w*)=.*|PORT_\d+_\w+=.*|PORT=\w+://.*)")


def _port(name: str, value: str) -> str:
    if not (re.fullmatch("[0-9]{1,5}", value.strip()) and 0 < int(value) < 1 << 16):
        raise ToolError(
            f"{name} is {value!r}, which is not a port", "set it to a number such as 8080, or unset it"
        )
    return value.strip()


def _settings(environ: Mapping[str, str]) -> dict[str, str]:
    """SM_VLLM_MAX_MODEL_LEN is the option max-model-len."""
    return {
        name.removeprefix(_PREFIX).lower().replace("_", "-"): environ[name]
        for name in sorted(environ)
        if name.startswith(_PREFIX) and not _SERVICE_LINK.fullmatch(f"{name}={environ[name]}")
    }


def _option(name: str, value: str) -> list[str]:
    """A switch is true, false or empty."""
    if value.lower() == "false":
        return [] if name in image_model.ONLY_ON or name.startswith("no-") else [f"--no-{name}"]
    return [f"--{name}"] if value.lower() in ("", "true") else [f"--{name}", value]


def _has_model_data() -> bool:
    """The start-up checks report a folder that this user cannot read."""
    is_there = os.path.isdir(SAGEMAKER_MODEL)
    return is_there and (not os.access(SAGEMAKER_MODEL, os.R_OK) or bool(os.listdir(SAGEMAKER_MODEL)))


def _sagemaker(environ: Mapping[str, str], say: Callable[[str], None]) -> list[str]:
    words = [word for name, value in _settings(environ).items() for word in _option(name, value)]
    options = arguments.parse(words)
    if named := options.get("model") or (_has_model_data() and SAGEMAKER_MODEL):
        words = [named, *arguments.without(words, ["model"])]
    elif not environ.get(model.VARIABLE):
        raise ToolError(
            f"There is no model in {SAGEMAKER_MODEL}, and the image holds none",
            f"give SageMaker the model's data, or set {_PREFIX}MODEL",
        )
    if "port" not in options:
        words += ["--port", _port(_SAGEMAKER_PORT, environ.get(_SAGEMAKER_PORT) or "8080")]
    is_open = any(fnmatchcase("/invocations", route) for route in key_middleware.opened(environ))
    if api_key.given(options, environ) and not is_open:
        say(
            "warning: SageMaker passes on no API key, so /invocations will refuse each of its requests.\n"
            f"  Fix: remove the key, since IAM checks the callers, or set {key_middleware.OPEN_VARIABLE}=/invocations."
        )
    return words


def added_arguments(
    command: list[str], words: list[str], environ: Mapping[str, str], say: Callable[[str], None]
) -> list[str]:
    """What to append to `command`, a server that was given `words`. Its own arguments win."""
    is_bare = not words and command[-1] == "serve"
    if is_bare and (_settings(environ) or _SAGEMAKER_PORT in environ or os.path.isdir(SAGEMAKER_MODEL)):
        say("note: `serve` has no arguments, so they come from SageMaker's variables and folder.")
        return _sagemaker(environ, say)
    if not environ.get("PORT", "").strip() or {"port", "uds", "headless"} & set(arguments.parse(words)):
        return []
    port = _port("PORT", environ["PORT"])
    say(f"note: the server will listen on port {port}, because PORT is set.")
    return ["--port", port]
