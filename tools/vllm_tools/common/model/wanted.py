"""What the recorded arguments ask of a model's files, and which arguments cannot be recorded."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from vllm_tools.common.model import references, split_name
from vllm_tools.image.start import arguments
from vllm_tools.spec import secrets
from vllm_tools.spec.errors import ToolError


class Wanted(NamedTuple):
    """All that decides which files are taken and whether they suffice, apart from the model itself."""

    load_format: str = "auto"
    include: Sequence[str] = ()
    """Patterns for more files."""
    named: Sequence[Sequence[str]] = ()
    """Each place in the arguments that names something, with the path that this would have in the model."""
    needs_tokenizer: bool = True
    trusts_code: bool | None = None
    """None leaves --trust-remote-code to whoever starts the container."""
    is_adapter: bool = False


ADAPTER = Wanted(is_adapter=True)


def split_words(text: str, what: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ToolError(
            f"{what} cannot be read: {error}", "quote it as for a shell", code="bad-option"
        ) from None


def _refuse_secrets(model: str, vllm_args: Sequence[str]) -> None:
    # A template's code assigns to names such as `key`, so only the shape of a secret counts in it.
    words = [
        word.flag if word.option == "chat-template" and "{" in word.value else word.flag + word.value
        for word in arguments.words(vllm_args)
    ]
    if (found := secrets.secret_options(words)) or any(secrets.hide(w) != w for w in (model, *vllm_args)):
        raise secrets.refusal(
            f"the model's {found[0] if found and found[0] else 'name or one of its arguments'}",
            "leave it out, and give it when the container runs, a key as VLLM_API_KEY and a token as HF_TOKEN",
        )


def _check_form(vllm_args: Sequence[str]) -> None:
    for word in arguments.words(vllm_args):
        if word.option in ("", "model", "revision"):
            cause = "must be options, and must not name a model or a revision"
            fix = "name one model, as NAME@REVISION, and give each other word its option, such as --max-model-len"
        elif re.search(r"\s", word.flag):
            cause = f"have {word.flag.split()[0]} and its value in one word"
            fix = "give them as two words, or join them with ="
        elif word.option == "config":
            cause = "name a --config file, which would be neither in the image nor checked"
            fix = "record its options as arguments, or give --config when the container runs"
        else:
            continue
        raise ToolError(f"the model's arguments {cause}", fix, code="bad-option")


def wanted(model: str, vllm_args: Sequence[str], include: Sequence[str]) -> Wanted:
    """Refuses the arguments that cannot be recorded in an image."""
    _refuse_secrets(model, vllm_args)
    _check_form(vllm_args)
    options, named = arguments.parse(vllm_args), []

    def note(place: str, value: str) -> str:
        named.append((place, references.inside(value, split_name(model)[0])))
        return value

    references.changed(vllm_args, note)
    trust = [word.option for word in arguments.words(vllm_args) if word.option.endswith("trust-remote-code")]
    return Wanted(
        options.get("load-format", "auto"),
        sorted(include),
        sorted(named),
        options.keys().isdisjoint({"tokenizer", "skip-tokenizer-init", "tokens-only"}),
        trust[-1] == "trust-remote-code" if trust else None,
    )
