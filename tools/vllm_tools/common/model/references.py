"""The places in `vllm serve`'s arguments that name a file, a folder or another repository."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from vllm_tools.common.model import FOLDER
from vllm_tools.image.start import arguments

# Is given the place, such as "speculative-config.model", and its value, and returns the value to put there.
Change = Callable[[str, str], str]

_PLACES = re.compile(
    r"tokenizer|chat-template|generation-config|hf-config-path|(tool|reasoning)-parser-plugin"
    r"|spec-(model|method)|speculative-config\.(model|method|subfolder)|lora-modules(\.path)?|default-mm-loras\..*"
    r"|hf-overrides\.((text|audio)_model_id|auto_map\..*)|model-loader-extra-config\..*(uri|dir)"
)
# PLACE=VALUE that names nothing: a template's own text, a keyword, or a class of the model's own code.
_NO_PATH = re.compile(
    r"chat-template=.*[{}\n].*|generation-config=(auto|vllm)|.*model=\[?ngram\]?|.*auto_map[^=]*=(?!.*--).*",
    re.DOTALL,
)
# These places take the name of a subfolder, and never its path.
SUBFOLDER = re.compile(r"spec.*(method|subfolder)")


def _changed(place: str, value: Any, change: Change) -> Any:
    if isinstance(value, dict):
        return {key: _changed(f"{place}.{key}", each, change) for key, each in value.items()}
    if not isinstance(value, str) or not value or _NO_PATH.fullmatch(f"{place}={value}"):
        return value
    if value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):  # vLLM reports what is not JSON.
            new = _changed(place, old := json.loads(value), change)
            return value if new == old else json.dumps(new)
    if place == "lora-modules":
        name, equals, path = value.partition("=")
        return name + equals + change(place, path)
    return change(place, value) if _PLACES.fullmatch(place) else value


def changed(words: Sequence[str], change: Change) -> list[str]:
    return [word.flag + _changed(word.option, word.value, change) for word in arguments.words(words)]


def inside(value: str, name: str) -> str:
    """The path that `value` would have within the model called `name`. The model itself is "."."""
    path = os.path.normpath(value)
    if value == name or path == FOLDER:
        return "."
    return path.removeprefix(f"{FOLDER}/")


def may_download(options: arguments.Options) -> bool:
    """Whether these options may make vLLM ask the Hub for more than the model."""
    nested = ("speculative-config", "default-mm-loras", "hf-overrides", "enable-lora", "trust-remote-code")
    return any(_PLACES.fullmatch(name) or name.partition(".")[0] in nested for name in options)
