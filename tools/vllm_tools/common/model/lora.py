"""A LoRA adapter on its own: its name, its files, and what no model could make vLLM apply."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tools.common.model import split_name, tensors
from vllm_tools.common.model.adapters import RANKS
from vllm_tools.common.model.contents import Locate, bad_model, read_json
from vllm_tools.common.model.tensors import Tensor
from vllm_tools.image.start import arguments
from vllm_tools.spec import secrets
from vllm_tools.spec.errors import ToolError

SETTINGS = "adapter_config.json"
# In the order that vLLM tries them.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
MERGE = "merge it into its base model with PEFT's merge_and_unload(), and build with that as the model"
SAVE = "save it again with PEFT's save_pretrained()"

# Variants of LoRA that vLLM lacks. Some releases refuse them, and others compute a plain LoRA instead.
_VARIANTS = (
    *("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("use_bdlora", "use_qalora", "trainable_token_indices"),
)
# Training with one of these changes the base model's own weights.
_CHANGES_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq", re.IGNORECASE)
# The only modules that vLLM takes whole from an adapter.
_HEADS = ("classifier", "score")
# PEFT lists this with them, even for a model that has no such module.
UNUSED_HEAD = "pre_classifier"
_FACTOR = re.compile(r"(.+)\.(?:lora_([AB])\.weight|lora_embedding_([AB]))")
# PEFT saves these beside the factors of an embedding.
_FROZEN = re.compile(r"(.*\b(?:embed_tokens|lm_head))\.base_layer\.weight")


class Change(NamedTuple):
    """What the adapter adds to one module's weight: the product of B and A."""

    a: Tensor
    b: Tensor
    is_embedding: bool

    @property
    def shape(self) -> tuple[int, int]:
        """That of the weight. An embedding has a row for each input, and a linear layer one for each output."""
        return (self.a.shape[1], self.b.shape[0]) if self.is_embedding else (self.b.shape[0], self.a.shape[1])

    def has_effect(self) -> bool:
        return bool(self.b.has_values() and self.a.has_values())


class Adapter(NamedTuple):
    settings: dict[str, Any]
    changes: dict[str, Change]
    """By the module's name in Transformers."""
    frozen: dict[str, Tensor]
    """Copies of the model's own weights, which vLLM passes over."""
    heads: dict[str, Tensor]
    """The weights of a classifier that replaces the model's."""

    @property
    def rank(self) -> int:
        return max(_ranks(self.settings))


def _bad_name(name: str, cause: str, fix: str) -> ToolError:
    return ToolError(f"{secrets.hide(name)!r} {cause}", fix, code="bad-option")


def sources(entries: Iterable[str]) -> dict[str, str]:
    """Of words that are NAME=SOURCE, or NAME alone."""
    found: dict[str, str] = {}
    for name, _, source in sorted(entry.partition("=") for entry in entries):
        if found.setdefault(name, source) != source:
            raise _bad_name(name, "is the name of two adapters", "give each a name of its own")
    return found


def check_names(adapters: Mapping[str, str], model: str, vllm_args: Sequence[str]) -> None:
    """A name is what requests choose by. It is also a folder's name, and a part of --lora-modules."""
    served = {word.value for word in arguments.words(vllm_args) if word.option == "served-model-name"}
    for name, source in adapters.items():
        if any(secrets.hide(text) != text for text in (name, source)):
            raise secrets.refusal(
                "an adapter's name or source", "take them out, and give a token as HF_TOKEN"
            )
        if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
            fix = "write NAME=SOURCE, with a name of letters, digits, dots, dashes and underscores"
            raise _bad_name(name, "cannot be the name of an adapter", fix)
        if name in (served or {split_name(model)[0]}):
            raise _bad_name(name, "is the name of both the model and an adapter", "rename the adapter")


@contextmanager
def naming(name: str) -> Iterator[None]:
    """An adapter's files are taken and checked as a model's are, so an error must say whose they are."""
    try:
        yield
    except ToolError as error:
        cause = error.cause.replace("the model's ", "its ")
        raise ToolError(f"the adapter {name}: {cause}", error.fix, error.exit_code, error.code) from error


def _ranks(settings: Mapping[str, Any]) -> list[int]:
    return [settings["r"], *(settings.get("rank_pattern") or {}).values()]


def read_settings(path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = read_json(SETTINGS, path)
    unsupported = {key: settings[key] for key in _VARIANTS if settings.get(key)}
    for key, plain in (("peft_type", "LORA"), ("bias", "none")):
        unsupported |= {key: settings[key]} if settings.get(key, plain) != plain else {}
    if _CHANGES_THE_BASE.fullmatch(str(start := settings.get("init_lora_weights"))):
        unsupported["init_lora_weights"] = start
    for key, value in unsupported.items():
        raise bad_model(f"vLLM applies only a plain LoRA, and {SETTINGS} has {key} = {value}", MERGE)
    try:
        numbers = [settings["lora_alpha"], *(settings.get("alpha_pattern") or {}).values()]
        sound = all(type(rank) is int and rank > 0 for rank in _ranks(settings)) and max(numbers) > 0
        whole = set(settings.get("modules_to_save") or ()).difference(_HEADS, [UNUSED_HEAD])
    except (LookupError, TypeError, AttributeError):
        sound = False
    if not sound or "target_modules" not in settings:
        raise bad_model(f"its {SETTINGS} needs target_modules, and an r and a lora_alpha above 0", SAVE)
    if whole:
        raise bad_model(f"vLLM cannot replace {min(map(str, whole))}, which is in modules_to_save", MERGE)
    if (rank := max(_ranks(settings))) > RANKS[-1]:
        raise bad_model(f"it has rank {rank}, and vLLM takes at most {RANKS[-1]}", MERGE)
    return settings


def files(names: Collection[str], locate: Locate) -> set[str]:
    """The two that vLLM loads. A folder from training has much else."""
    if SETTINGS not in names:
        below = sorted(posixpath.dirname(name) for name in names if name.endswith(f"/{SETTINGS}"))
        raise bad_model(
            f"it has no {SETTINGS}",
            "name the folder or the repository that PEFT saved it to"
            + (f", such as its folder {below[-1]}" if below else ""),
        )
    read_settings(locate(SETTINGS))
    if not (weights := [name for name in WEIGHTS if name in names]):
        raise bad_model(f"it has no {WEIGHTS[0]}", SAVE)
    return {SETTINGS, weights[0]}


def _change(module: str, factors: Mapping[str, Tensor], is_embedding: bool, ranks: list[int]) -> Change:
    if len(factors) < 2:
        raise bad_model(f"it has only one of the two factors of {module}", SAVE)
    a, b = factors["A"], factors["B"]
    # The factors of fused experts have one rank's rows for each expert.
    is_fused = ".experts" in module
    if not (
        len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] and (is_fused or a.shape[0] in ranks)
    ):
        cause = f"the factors of {module} have the shapes {a.shape} and {b.shape}, and {SETTINGS} has r = {ranks[0]}"
        raise bad_model(cause, SAVE)
    return Change(a, b, is_embedding)


def read(folder: Path) -> Adapter:
    """Of a folder that holds the adapter's `files`."""
    adapter = Adapter(read_settings(folder / SETTINGS), {}, {}, {})
    weights = next(folder / name for name in WEIGHTS if (folder / name).exists())
    factors: dict[tuple[str, bool], dict[str, Tensor]] = {}
    for full, tensor in tensors.read(weights).items():
        name = full.replace("base_model.model.", "") if full.startswith("base_model.model.") else full
        if found := _FACTOR.fullmatch(name):
            factors.setdefault((found[1], bool(found[3])), {})[found[2] or found[3]] = tensor
        elif found := _FROZEN.fullmatch(name):
            adapter.frozen[found[1]] = tensor
        elif name.rpartition(".")[0] in _HEADS:
            adapter.heads[name] = tensor
        else:
            raise bad_model(f"vLLM cannot load its tensor {name}, which is no factor of a LoRA", MERGE)
    for (module, is_embedding), pair in sorted(factors.items()):
        adapter.changes[module] = _change(module, pair, is_embedding, _ranks(adapter.settings))
    if not (adapter.heads or any(change.has_effect() for change in adapter.changes.values())):
        raise bad_model(
            "it would change nothing, because its factors are missing or all zero",
            f"train it, and then {SAVE}",
        )
    return adapter
