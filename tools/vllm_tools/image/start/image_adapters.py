"""Adds the LoRA adapters that the image holds to the arguments of its model's server."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress

from vllm_tools.common.model import adapters
from vllm_tools.image.start import arguments

_DEFAULT_RANK = 16
# vLLM's default puts one adapter into a batch, so that the others wait. Each place takes memory from the KV cache.
_MOST_IN_A_BATCH = 4


def held() -> dict[str, adapters.Held]:
    with suppress(FileNotFoundError), open(adapters.RECORD) as file:
        return adapters.parse_record(file.read())
    return {}


def _name(module: str) -> str:
    """Of a value of --lora-modules. vLLM reports one that is neither NAME=PATH nor JSON."""
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(module)["name"])
    return module.partition("=")[0]


def given(words: list[str]) -> dict[str, str]:
    """The values of the last --lora-modules, or else those in a --config file, by their names."""
    values: list[str] | None = None
    for word in arguments.words(words):
        if word.option == "lora-modules":
            values = [*([] if word.flag else values or []), word.value]
    if values is None:
        values = [arguments.parse(words).get("lora-modules", "")]
        with suppress(ValueError, SyntaxError):  # The option holds the file's list as Python prints it.
            values = list(map(str, ast.literal_eval(values[0]))) if values[0].startswith("[") else values
    return {_name(value): value for value in values if value}


def _module(name: str, adapter: adapters.Held) -> str:
    if adapter.fused_experts:
        return json.dumps({"name": name, "path": adapter.path, "is_3d_lora_weight": True})
    return f"{name}={adapter.path}"


def added(words: list[str], own: Mapping[str, adapters.Held]) -> list[str]:
    """`words` are options only. The user's adapters are served too, and the user's names and other options win."""
    options = arguments.parse(words)
    if not own or "no-enable-lora" in options:
        return words
    modules = {name: _module(name, adapter) for name, adapter in own.items()} | given(words)
    rank = max(_DEFAULT_RANK, *(adapter.rank for adapter in own.values()))
    defaults = [
        "--enable-lora",
        f"--max-lora-rank={min(each for each in adapters.RANKS if each >= rank)}",
        *sorted({switch for adapter in own.values() for switch in adapter.switches}),
    ]
    if "max-cpu-loras" not in options:  # That must be no less.
        defaults.append(f"--max-loras={min(len(modules), _MOST_IN_A_BATCH)}")
    kept = arguments.without(words, ["lora-modules"])
    return ["--lora-modules", *modules.values(), *arguments.without(defaults, options), *kept]
