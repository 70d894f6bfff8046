"""Whether vLLM would apply the whole of an adapter to a model.

vLLM checks only the last part of a module's name. It passes over a module that the model lacks, and pads a factor that
is too small. So the adapter is compared with the names and shapes in the model's own files.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

from vllm_tools.common.model.contents import bad_model
from vllm_tools.common.model.lora import MERGE, SETTINGS, UNUSED_HEAD, Adapter
from vllm_tools.common.model.tensors import Tensor
from vllm_tools.image.start import arguments
from vllm_tools.spec.errors import ToolError

EMBEDDINGS = "--enable-lora-embedding-modules"
# What older releases ignore or refuse in an adapter's settings.
NEWER_SETTINGS = ("rank_pattern", "alpha_pattern", UNUSED_HEAD)
_MIXED_EXPERTS = "--enable-mixed-moe-lora-format"
_TOWERS = "enable-tower-connector-lora"

_WEIGHT = re.compile(r"(.+)\.(weight|qweight|weight_packed)")
# Where the same layers lie in a model's files, in an adapter and in vLLM may differ by one of these.
_AROUND_TEXT = r"^(model\.(language|text)_model|(language_model|llm|thinker)(\.model)?|model)\."
_AROUND_BASE = r"^(model|transformer|bert|roberta)\."
_TOWER = re.compile(r"visual|vision|audio|projector|connector|merger|resampler|^(vpm|mlp1)\.")
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
# Mistral's own format, in the words of Transformers.
_MISTRAL = {
    r"attention\.w([qkvo])$": r"self_attn.\1_proj",
    **{rf"feed_forward\.w{n}$": f"mlp.{name}_proj" for n, name in enumerate(("gate", "down", "up"), 1)},
    r"^tok_embeddings$": "model.embed_tokens",
    r"^layers\.": "model.layers.",
    r"^output$": "lm_head",
}


@dataclass(frozen=True)
class Support:
    """What the image's vLLM does with adapters of this architecture. None is for what it could not say."""

    lora: bool | None = None
    settings: Collection[str] = ()
    """Those of NEWER_SETTINGS that it knows."""
    embeddings_switch: bool = False
    """Whether it passes over embeddings without EMBEDDINGS."""
    embeddings: Collection[str] | None = None
    towers: bool | None = None
    fused_experts: bool | None = None
    packed: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Base:
    """The model that the adapters are for."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    words: Sequence[str] = ()
    """The recorded arguments."""
    has_pooling_files: bool = False

    @cached_property
    def options(self) -> arguments.Options:
        return arguments.parse(self.words)

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def is_multimodal(self) -> bool:
        return any(re.fullmatch(r"(text|vision|audio|thinker)_config", key) for key in self.config)

    @property
    def is_pooling(self) -> bool:
        asked = self.options.get("runner") == "pooling" or self.options.get("convert") in (
            "embed",
            "classify",
        )
        generates = self.architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
        return asked or self.has_pooling_files or not generates

    def setting(self, name: str) -> Any:
        return (self.config.get("text_config") or self.config).get(name)

    @cached_property
    def _around(self) -> str:
        if self.is_multimodal:
            return _AROUND_TEXT
        is_bare = not any(re.match(_AROUND_BASE, name) for name in self._weights)
        return _AROUND_BASE if is_bare or self.is_pooling else "^$"

    def key(self, module: str) -> str:
        """The same for two names that vLLM takes for the same module."""
        return re.sub(self._around, "", module)

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        """A tensor of fused experts keeps its whole name."""
        found = {}
        renamed = _MISTRAL if "tok_embeddings.weight" in self.tensors else {}
        for name, tensor in self.tensors.items():
            if (weight := _WEIGHT.fullmatch(name)) or re.search(r"\.experts\.\D", name):
                module = weight[1] if weight else name
                for old, new in renamed.items():
                    module = re.sub(old, new, module)
                found[module] = tensor
        return found

    @cached_property
    def modules(self) -> dict[str, Tensor]:
        """Those that vLLM runs, by their keys. The files may have more layers, for speculative decoding."""
        layers, found = self.setting("num_hidden_layers"), {}
        for module, tensor in self._weights.items():
            layer = re.match(r"(?:model\.)?layers\.(\d+)\.", key := self.key(module))
            if not (layer and layers and int(layer[1]) >= layers):
                found[key] = tensor
        if not self.is_pooling and (tied := found.get(self.key("model.embed_tokens"))):
            found.setdefault("lm_head", tied)
        # vLLM's BERT has this layer, but gives it no LoRA.
        found.pop("pooler.dense", None)
        return found


def _misfit(adapter: Adapter, cause: str) -> ToolError:
    trained = adapter.settings.get("base_model_name_or_path")
    fix = "build it with the model that it was trained on" + (
        f", which it names as {trained}" if trained else ""
    )
    return bad_model(f"it does not fit the model. {cause}", fix)


def _has_shape(weight: Tensor, shape: tuple[int, int], base: Base) -> bool:
    """Quantized weights are packed along one side, or along both, and may be transposed."""
    if not weight.is_packed or weight.bits == 8 * prod(weight.shape) == 8 * prod(shape):
        # GPT-2 and its kin store the transpose.
        return weight.shape == (shape[::-1] if "n_embd" in base.config and weight.shape != shape else shape)
    bits = (base.config.get("quantization_config") or {}).get("bits")
    sizes = [prod(shape) * each for each in ([bits] if bits else [4, 8])]
    return weight.bits in sizes and not {1, *shape}.isdisjoint(weight.shape)


def _check_shape(module: str, shape: tuple[int, int], adapter: Adapter, base: Base) -> None:
    if not (weight := base.modules.get(base.key(module))):
        raise _misfit(adapter, f"vLLM would find no module {module} to apply it to")
    if not _has_shape(weight, shape, base):
        stored = "is packed as" if weight.is_packed else "has"
        raise _misfit(
            adapter, f"It is for a {module} of shape {shape}, and that weight {stored} {weight.shape}"
        )


def _is_idle_tower(module: str, adapter: Adapter, base: Base) -> bool:
    """Training on text leaves a tower's factors at zero, and Transformers may name it otherwise than the files do.

    vLLM passes over such a module if it knows the last part of the name.
    """
    if not (base.is_multimodal and _TOWER.search(module)) or adapter.changes[module].has_effect():
        return False
    last = "." + module.rpartition(".")[2]
    return any(key.endswith(last) for key in base.modules)


def _check_experts(block: str, names: Collection[str], adapter: Adapter, base: Base) -> None:
    """Either side may have a module for each expert, or two tensors for all of them."""
    held = [key for key in base.modules if key.startswith(f"{base.key(block)}.")]
    if not held:
        raise _misfit(adapter, f"vLLM would find no module {block} to apply it to")
    is_comparable = block not in names and bool(_LAYER.search(held[0].rpartition(".experts")[2]))
    for module in names:
        shape, width = adapter.changes[module].shape, base.setting("hidden_size")
        if is_comparable:
            _check_shape(module, shape, adapter, base)
        elif width and width not in shape:
            raise _misfit(adapter, f"It is for a {module} of shape {shape}, and hidden_size is {width}")
    if len(names) < (len(held) if is_comparable else 2):
        raise bad_model(f"vLLM needs factors for every weight of {block}, and it has only some", MERGE)


def _check_depth(adapter: Adapter, base: Base) -> None:
    """PEFT adapts a named module in every layer. So an adapter that ends early is for a model with fewer layers."""
    targets = adapter.settings["target_modules"]
    is_limited = any(
        adapter.settings.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules")
    )
    if is_limited or not isinstance(targets, list) or any(re.search(r"(^|\.)\d+\.", str(t)) for t in targets):
        return
    # One kind of module may end early: Gemma 4's files have a k_proj for layers that share another layer's.
    stacks: dict[str, list[tuple[int, str]]] = {}
    for key in map(base.key, adapter.changes):
        if number := _LAYER.search(key):
            stacks.setdefault(key[: number.start()], []).append((int(number[0]), key[number.end() :]))
    for stack, modules in stacks.items():
        count = len(found := {layer for layer, _ in modules})
        further = base.modules.keys() & {f"{stack}{count}{module}" for _, module in modules}
        if count > 1 and found == set(range(count)) and further:
            raise _misfit(adapter, f"It has {count} layers, and there is also {min(further)}")


def _check_head(adapter: Adapter, base: Base) -> None:
    classifies = base.architecture.endswith("Classification") or base.options.get("convert") == "classify"
    for name, tensor in adapter.heads.items():
        if not classifies:
            raise _misfit(adapter, f"It has the head {name}, and {base.architecture} is no classifier")
        if (held := base.tensors.get(name)) and held.shape[1:] != tensor.shape[1:]:
            raise _misfit(adapter, f"Its {name} has shape {tensor.shape}, and that weight has {held.shape}")
        labels = base.options.number("max-lora-cls-labels", held.shape[0] if held else tensor.shape[0])
        if tensor.shape[0] > labels:
            fix = f"record --max-lora-cls-labels {tensor.shape[0]}"
            raise bad_model(
                f"it has {tensor.shape[0]} labels, and vLLM would make room for {labels:.0f}", fix
            )


def _check_options(adapter: Adapter, base: Base, support: Support) -> None:
    """The recorded arguments win over those that the launcher adds."""
    if "no-enable-lora" in base.options or base.options.number("max-lora-rank", adapter.rank) < adapter.rank:
        cause = f"it has rank {adapter.rank}, and the recorded arguments allow no such LoRA"
        raise bad_model(cause, "leave out --max-lora-rank and --no-enable-lora")
    targets = {word.value for word in arguments.words(base.words) if word.option == "lora-target-modules"}
    for parent, parts in support.packed.items():
        targets |= {parent, *parts} if targets & {parent, *parts} else set()
    for module in adapter.changes if targets else ():
        last = "experts" if ".experts" in module else module.rpartition(".")[2]
        if targets.isdisjoint({module, last}):
            fix = f"add {last} to that option, or leave the option out"
            raise bad_model(f"vLLM would ignore {module}, which --lora-target-modules leaves out", fix)
    for module, change in adapter.changes.items() if base.is_multimodal else ():
        if _TOWER.search(module) and not (_TOWERS in base.options and support.towers) and change.has_effect():
            fix = f"record --{_TOWERS}, which is experimental, or {MERGE}" if support.towers else MERGE
            raise bad_model(f"vLLM would ignore {module}, which is outside the language model", fix)


def has_fused_experts(adapter: Adapter) -> bool:
    return any(module.endswith(".experts") for module in adapter.changes)


def _switches(adapter: Adapter, support: Support) -> Iterator[str]:
    for module, change in adapter.changes.items():
        last = module.rpartition(".")[2]
        if change.is_embedding or last == "lm_head":
            if support.embeddings is not None and last not in support.embeddings:
                raise bad_model(f"vLLM applies no LoRA to {module} in this architecture", MERGE)
            if support.embeddings_switch:
                yield EMBEDDINGS
        elif ".experts" in module and support.fused_experts not in (None, has_fused_experts(adapter)):
            yield _MIXED_EXPERTS


def check(adapter: Adapter, base: Base, support: Support) -> list[str]:
    """Returns the switches that vLLM needs for this adapter."""
    if support.lora is False:
        raise bad_model(f"this vLLM supports no LoRA for {base.architecture}", MERGE)
    used = {*filter(adapter.settings.get, adapter.settings), *(adapter.settings.get("modules_to_save") or ())}
    for key in NEWER_SETTINGS:
        if key in used and key not in support.settings:
            raise bad_model(
                f"this vLLM does not know {key} in {SETTINGS}", f"take a newer release, or {MERGE}"
            )
    blocks: dict[str, list[str]] = {}
    for module, change in adapter.changes.items():
        if block := re.match(r".*\.experts\b", module):
            blocks.setdefault(block[0], []).append(module)
        elif base.key(module) in base.modules or not _is_idle_tower(module, adapter, base):
            _check_shape(module, change.shape, adapter, base)
    for name, modules in blocks.items():
        _check_experts(name, modules, adapter, base)
    for module, tensor in adapter.frozen.items():
        _check_shape(module, (tensor.shape[0], tensor.shape[-1]), adapter, base)
    _check_depth(adapter, base)
    _check_head(adapter, base)
    _check_options(adapter, base, support)
    return sorted(set(_switches(adapter, support)))
