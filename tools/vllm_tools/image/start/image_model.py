"""Serves the model that the image holds, unless the user names another."""

import os
import shlex
from collections.abc import MutableMapping
from contextlib import suppress

from vllm_tools.common.model import (
    ARGUMENTS_VARIABLE,
    FOLDER,
    SUMS,
    VARIABLE,
    own_path,
    references,
    split_name,
)
from vllm_tools.image.start import arguments, image_adapters
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.secrets import hide

# The switches that have no `--no-` form. They are off unless they are given.
ONLY_ON = (
    *("aggregate-engine-logging", "data-parallel-multi-port-external-lb", "disable-log-stats"),
    *("grpc", "headless", "help"),
)


def _path(held: str) -> str:
    """A mount over FOLDER hides the image's model, and does not get that model's identity."""
    with suppress(OSError), open(f"{FOLDER}/{SUMS}", "rb") as sums:
        if os.path.isdir(path := own_path(held, sums.read())):
            return path
    return FOLDER


def is_meant(words: list[str], held: str) -> bool:
    """Whether a server with these arguments is to use `held`, which is the image's NAME[@COMMIT]."""
    name, commit = split_name(held)
    options = arguments.parse(words)
    named = arguments.model(words, options).rstrip("/")
    return (
        bool(held) and named in ("", name, FOLDER, _path(held)) and options.get("revision", commit) == commit
    )


def _recorded(environ: MutableMapping[str, str], path: str) -> list[str]:
    """The recorded arguments, with a full path wherever they name a part of the model."""
    name = split_name(environ[VARIABLE])[0]

    def full(place: str, value: str) -> str:
        found = os.path.normpath(os.path.join(path, references.inside(value, name)))
        return found if os.path.exists(found) and not references.SUBFOLDER.fullmatch(place) else value

    recorded = references.changed(shlex.split(environ.get(ARGUMENTS_VARIABLE, "")), full)
    has_name = "served-model-name" in arguments.parse(recorded)
    return recorded if has_name else [*recorded, "--served-model-name", name]


def _switched_off(words: list[str], options: arguments.Options) -> list[str]:
    """What a --config file sets to false. `vllm serve` drops those lines, which leaves a default of true on."""
    off = [f"--{name}" for name in options if name.startswith("no-") and not name.startswith("no-no-")]
    return arguments.without(off, [*ONLY_ON, *(word.option for word in arguments.words(words))])


def apply(
    command: list[str], words: list[str], environ: MutableMapping[str, str]
) -> tuple[list[str], list[str]]:
    """The command and its arguments, with the image's model, its adapters and its recorded arguments in them.

    For that model, `environ` puts the Hub's client offline, so that its code cannot fetch what is not locked.
    """
    held, program = environ.get(VARIABLE, ""), command[: len(command) - len(words)]
    # `vllm serve` takes the first model, as its first argument. The server's modules take the last --model.
    flag = [] if program[-1] == "serve" else ["--model"]
    places = ("", "model") if held else ("model",)
    named = list(dict.fromkeys(w.value for w in arguments.words(words) if w.option in places and w.value))
    if not flag and len(named) > 1:
        raise ToolError(
            hide(f"The arguments name two models, {named[0]} and {named[1]}, and a server has one"),
            "leave one out. If one is an option's value, write it as --OPTION=VALUE",
        )
    options = arguments.parse(words)
    if is_meant(words, held):
        path = _path(held)
        kept = [*arguments.without(_recorded(environ, path), options), *_switched_off(words, options)]
        kept += arguments.without(words, ["", "model", "revision"])
        # The adapters were checked against the image's weights, and not against those of a mount.
        words = [*flag, path, *image_adapters.added(kept, image_adapters.held() if path != FOLDER else {})]
        if not references.may_download(options):
            environ.setdefault("HF_HUB_OFFLINE", "1")
    elif held and (named or "model" not in options):
        # With only another --revision, vLLM would take its default model. It misses a model after some options.
        model = arguments.model(words, options) or split_name(held)[0]
        words = [*flag, model, *arguments.without(words, places)]
    return [*program, *words], words
