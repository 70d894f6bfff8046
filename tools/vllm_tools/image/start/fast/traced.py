"""Lets vLLM save and load a model of the Transformers backend, as it does a native one, instead of tracing it again.

vLLM switches that off for the whole backend. Three things stand in its way, and each has its answer here:
- Transformers wraps `forward` in closures, which torch cannot save. So a plain function that calls it is compiled.
- vLLM's key would name only that wrapper, and miss the code that rewrites the layers. So the key gets more.
- A saved model skips vLLM's check for buffers that change under CUDA graphs. So only known classes are saved.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import MethodType
from typing import Any

from vllm_tools.image.start import code_caches
from vllm_tools.image.start.fast import note

_KNOWN = (
    "transformers.models.gemma.modeling_gemma.GemmaModel",
    "transformers.models.llama.modeling_llama.LlamaModel",
    "transformers.models.qwen2.modeling_qwen2.Qwen2Model",
)
_SWITCH, _KEY = "_allow_aot_compile", "_model_hash_key"


def _forward(model: Any, *arguments: Any, **options: Any) -> Any:
    return type(model).forward(model, *arguments, **options)


def _layout(model: Any) -> Iterator[object]:
    """What a trace takes as constant. A quantisation's own file can change it, and is in no key of vLLM's."""
    for path, module in model.named_modules():
        yield path, type(module), list(module._forward_pre_hooks), list(module._forward_hooks)
        for name, value in sorted((vars(module) | module._parameters | module._buffers).items()):
            if isinstance(value, bool | int | float | str):
                yield name, value
            elif isinstance(value, import_module("torch").Tensor):
                yield name, value.dtype, value.shape, value.stride()
            else:
                yield name, type(value)


def _obstacle(model: Any) -> str:
    kind, config = type(model), model.vllm_config
    if f"{kind.__module__}.{kind.__name__}" not in _KNOWN:
        return "its class is not among those that are known to load correctly"
    # These hang hooks on the layers or wrap them, and are not known to give the same answers.
    if config.parallel_config.pipeline_parallel_size > 1 or config.speculative_config:
        return "it has pipeline stages or speculative decoding"
    if config.lora_config or config.model_config.is_multimodal_model:
        return "it has LoRA adapters or is part of a multimodal model"
    envs = import_module("vllm.envs")
    if not (envs.VLLM_USE_AOT_COMPILE and envs.VLLM_USE_MEGA_AOT_ARTIFACT):
        return "a variable tells vLLM not to save whole models"
    if not {_SWITCH, _KEY} <= set(kind.__call__.__code__.co_names):
        return "this vLLM saves its models in another way"
    return ""


def _extend_key() -> None:
    decorators = import_module("vllm.compilation.decorators")
    plain = getattr(decorators, _KEY)

    def key(forward: Any) -> str:
        if not vars(model := forward.__self__).get("_is_saved_by_us"):
            return str(plain(forward))
        return hashlib.sha256(
            repr([plain(forward), code_caches.factor(), *_layout(model)]).encode()
        ).hexdigest()

    if plain.__module__ != __name__:
        setattr(decorators, _KEY, key)


def _save(model: Any) -> None:
    type(model).save_aot_compiled_function(model)
    if not os.path.exists(model._aot_compilation_path):
        note(f"{type(model).__name__} is traced at each start, because vLLM has not saved it.")


def save_models() -> None:
    wrapper = import_module("vllm.compilation.wrapper").TorchCompileWithNoGuardsWrapper
    plain: Callable[..., None] = wrapper.__init__

    def prepare(model: Any, *arguments: Any, **options: Any) -> None:
        is_traced = not vars(model).get(_SWITCH) or "_is_saved_by_us" in vars(model)
        if not (is_traced and type(model).__module__.startswith("transformers")):
            return plain(model, *arguments, **options)
        try:
            if not (obstacle := _obstacle(model)):
                _extend_key()
        except (ImportError, AttributeError) as error:
            obstacle = f"this vLLM is laid out differently ({error})"
        if obstacle:
            note(f"{type(model).__name__} is traced at each start, because {obstacle}.")
            return plain(model, *arguments, **options)
        vars(model).update({_SWITCH: True, "_is_saved_by_us": True})
        model.save_aot_compiled_function = partial(_save, model)
        model.forward = MethodType(_forward, model)  # vLLM compiles what it finds here.
        plain(model, *arguments, **options)
        del model.forward

    wrapper.__init__ = prepare
