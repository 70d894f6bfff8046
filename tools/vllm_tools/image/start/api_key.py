"""Makes an API key cover the whole server. vLLM's own check covers only the paths in _VLLM_GUARDS."""

import re
from collections.abc import Mapping

from vllm_tools.image.start import arguments, key_middleware
from vllm_tools.image.start.arguments import Options
from vllm_tools.spec.errors import ToolError

VARIABLE = "VLLM_API_KEY"
MIDDLEWARE = f"--middleware={key_middleware.MODULE}.RequireKey"
_RUST = "VLLM_USE_RUST_FRONTEND"
_VLLM_GUARDS = ("/v1", "/v2", "/inference", "/cohere")
# A --config file's empty list arrives as text, and so does its null, which vLLM would take as the key "None".
_EMPTY = re.compile(r"[\s\[\]',]*|None")


def given(options: Options, environ: Mapping[str, str]) -> str | None:
    """The first key, or None if there is none. As in vLLM, the option wins over the variable."""
    # `api-key: false` in a --config file arrives as a switch, which has an empty value.
    key = options.get("api-key", options.get("no-api-key"))
    place = VARIABLE if key is None else "--api-key"
    if key is None and (key := environ.get(VARIABLE)) is None:
        return None
    if _EMPTY.fullmatch(key):
        raise ToolError(
            f"{place} is empty, so it would protect nothing",
            "give it a key, or remove it for a server that anyone may use",
        )
    if key != key.strip():
        raise ToolError(
            f"{place} begins or ends with white space, which no client can send",
            "remove the space or line break, also from the file or Secret that holds the key",
        )
    return key


def _check_enforceable(options: Options, environ: Mapping[str, str]) -> None:
    instead = "or remove the key and check it in a gateway"
    if {"grpc", "grpc-port"} & set(options):
        raise ToolError("vLLM's gRPC server checks no API key", f"serve HTTP, {instead}")
    if environ.get(_RUST, "0").strip() != "0" and "headless" not in options:
        raise ToolError(
            "vLLM's Rust frontend leaves some routes open, in spite of an API key",
            f"unset {_RUST}, {instead}",
        )
    for route in key_middleware.opened(environ):
        if not route.startswith("/") or route.startswith(_VLLM_GUARDS):
            raise ToolError(
                f"{key_middleware.OPEN_VARIABLE} cannot open {route}",
                f"list paths such as /version,/load. vLLM itself guards {', '.join(_VLLM_GUARDS)}",
            )


def enforce(command: list[str], words: list[str], environ: Mapping[str, str]) -> list[str]:
    """`command`, a server that was given `words`, with the middleware if it has a key."""
    options = arguments.parse(words)
    if "help" in options:
        return command
    if given(options, environ):
        _check_enforceable(options, environ)
        return [*command, MIDDLEWARE]  # The last middleware is the first to see a request.
    for name in ("conf", "confi", "config"):
        if options.get(name) and given(arguments.parse(["--config", options[name]]), {}):
            raise ToolError(
                f"{options[name]} has an API key, but vLLM ignores a file that is named in this way",
                f"write --config {options[name]}, in full and as two words",
            )
    return command
