"""The few `vllm serve` options that the launcher needs, read by vLLM's rules without importing it."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

_ALIASES = {
    "-h": "help",
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dpl": "data-parallel-size-local",
    "-dpb": "data-parallel-backend",
    "-ac": "attention-config",
    "-cc": "compilation-config",
    "-sc": "speculative-config",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "device-memory-utilization": "gpu-memory-utilization",
}
# The options that say where and how a server listens. None of them is a secret.
LISTENING = ("grpc", "headless", "host", "port", "ssl-cert-reqs", "ssl-certfile", "uds")
# vLLM takes any abbreviation that fits one option. These are the options whose abbreviations are recognised here.
# An option whose whole name begins one of them must be listed too.
SPELLED_OUT = (
    *LISTENING,
    *("api-key", "hf-token", "shutdown-timeout", "kv-cache-memory-bytes", "enforce-eager", "max-model-len"),
    *("model", "revision", "served-model-name", "load-format", "trust-remote-code", "no-trust-remote-code"),
    *("tokenizer", "skip-tokenizer-init", "chat-template", "generation-config", "hf-config-path"),
    *("hf-overrides", "speculative-config", "spec-model", "spec-method", "lora-modules", "default-mm-loras"),
    *("tool-parser-plugin", "reasoning-parser", "reasoning-parser-plugin", "model-loader-extra-config"),
)
# A word is the model if no option takes it. vLLM itself refuses a second model that follows any other switch.
SWITCH = re.compile(r"(no|enable|disable|enforce|trust|skip)-(?!access-log-for).*|async-scheduling|headless")
SEVERAL_VALUES = re.compile(
    r"api-key|served-model-name|numa-bind-.*"
    r"|.*-(domains|traces|params|sizes|buckets|patterns|layers|processors|modules|ids|names)"
)


class Options(dict[str, str]):
    """Values by long option name, with no dashes in front. A switch has the value "", also as no-NAME."""

    def number(self, name: str, default: float) -> float:
        """The value as a number, with vLLM's suffixes (k is 1000, K is 1024).

        A malformed value gives the default: vLLM's own parser will reject it.
        """
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)([kmgtKMGT]?)", self.get(name, "").strip())
        if not match:
            return default
        digits, suffix = match.groups()
        power = "kmgt".index(suffix.lower()) + 1 if suffix else 0
        return float(digits) * float((1024 if suffix.isupper() else 1000) ** power)


class Word(NamedTuple):
    """One argument. `flag` is "--port" or "--port=", or is empty in a word that is only a value."""

    option: str  # Empty for a word that no option takes.
    flag: str
    value: str


def words(arguments: Sequence[str]) -> Iterator[Word]:
    option = ""
    for argument in arguments:
        if re.match(r"--?[A-Za-z]", argument):
            flag, equals, value = argument.partition("=")
            option = _name(flag)
            yield Word(option, flag + equals, value)
            if equals or SWITCH.fullmatch(option):
                option = ""
        else:
            yield Word(option, "", argument)
            if not SEVERAL_VALUES.fullmatch(option):
                option = ""


def parse(arguments: Sequence[str], cwd: str = ".") -> Options:
    """Read the arguments that follow `serve`. They win over those of a --config file."""
    given = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument.startswith("-"):
            flag, equals, value = argument.partition("=")
            given[_name(flag)] = value if equals else "" if following.startswith("-") else following
    # vLLM reads the file for `--config FILE` only; it accepts `--config=FILE` and ignores it.
    config = _config(os.path.join(cwd, given["config"])) if "--config" in arguments else {}
    return Options(config | given)


def model(arguments: Sequence[str], options: Options) -> str:
    """The model's name or path. A positional argument wins over --model and the --config file."""
    positional = (word.value for word in words(arguments) if not word.option)
    return next(positional, "") or options.get("model", "")


def without(arguments: Sequence[str], names: Collection[str]) -> list[str]:
    """Leave out these options with their values, their opposites and their `--NAME.KEY` forms."""
    unwanted = set(map(_switched_on, names))
    return [
        word.flag + word.value
        for word in words(arguments)
        if unwanted.isdisjoint({_switched_on(word.option), word.option.partition(".")[0]})
    ]


def _switched_on(name: str) -> str:
    return re.sub("^disable-", "enable-", name.removeprefix("no-"))


def _name(flag: str) -> str:
    name, dot, key = flag.removeprefix("--").partition(".")
    name = name.replace("_", "-")
    meant = [option for option in SPELLED_OUT if option.startswith(name)]
    return (meant[0] if len(meant) == 1 else _ALIASES.get(name, name)) + dot + key


def _config(path: str) -> dict[str, str]:
    # vLLM's own dependency, so both read the file alike. Imported late: it is slow to load.
    import yaml  # type: ignore[import-untyped,unused-ignore]

    try:
        with open(path, "rb") as file:
            config = yaml.safe_load(file)
    except (OSError, yaml.YAMLError):
        return {}  # vLLM reports it.
    if not isinstance(config, dict):
        return {}
    return {
        _name(f"--no-{key}" if value is False else f"--{key}"): "" if isinstance(value, bool) else str(value)
        for key, value in config.items()
    }
