"""Checks each adapter against the model and the image's vLLM, and writes the adapters' layer."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

from vllm_tools.common.model import FOLDER, SUMS, adapters, fit, lora, tensors, weights
from vllm_tools.common.model.contents import WEIGHTS, read_json
from vllm_tools.common.record import SITE
from vllm_tools.spec.wheels import sha256
from vllm_tools.steps import read_slice
from vllm_tools.steps.adapters import CONTEXT, SOURCES
from vllm_tools.steps.model import make_reproducible

# The folders of the model's layers.
MODEL = Path("/model")
LAYER = Path("/layer")


def read_base(words: list[str], load_format: str) -> fit.Base:
    files = {path.name: path for path in MODEL.glob(f"*{FOLDER}/*")}
    config = read_json("config.json", files["config.json"]) if "config.json" in files else {}
    found: dict[str, tensors.Tensor] = {}
    for name in weights.first_of(files, "", weights.formats(load_format), files.__getitem__):
        found |= tensors.read(files[name]) if name.endswith(WEIGHTS) else {}
    return fit.Base(config, found, words, "modules.json" in files)


def _mentions(module: str, word: str) -> bool:
    return (path := SITE / "vllm" / module).is_file() and word in path.read_text()


def _ask_vllm(base: fit.Base, support: fit.Support) -> fit.Support:
    from vllm.model_executor.models import ModelRegistry, supports_lora

    # vLLM makes a pooling model that it has no class for out of the one that generates text.
    generating = re.sub(r"(Model|For\w+Classification)$", "ForCausalLM", base.architecture)
    kind = (ModelRegistry.models.get(base.architecture) or ModelRegistry.models[generating]).load_model_cls()
    # These classes learn about their embeddings only when a model is built.
    is_wrapper = base.is_multimodal or ".models.transformers" in kind.__module__
    return replace(
        support,
        lora=bool(supports_lora(kind)),
        embeddings=None if is_wrapper else getattr(kind, "embedding_modules", ()),
        towers=getattr(kind, "supports_tower_connector_lora", False),
        fused_experts=getattr(kind, "is_3d_moe_weight", False),
        packed=getattr(kind, "packed_modules_mapping", {}),
    )


def _support(base: fit.Base, cross_built: bool) -> fit.Support:
    support = fit.Support(
        settings=[word for word in fit.NEWER_SETTINGS if _mentions("lora/peft_helper.py", word)],
        embeddings_switch=_mentions("engine/arg_utils.py", fit.EMBEDDINGS),
    )
    why = "the image is for another architecture"
    try:
        if not cross_built:
            return _ask_vllm(base, support)
    except Exception as error:  # The class may come from a plugin, or need a GPU.
        why = repr(error)[:200]
    print(f"note: vLLM could not be asked whether {base.architecture or 'the model'} supports LoRA: {why}")
    return support


def main() -> None:
    asked = read_slice()
    base = read_base(asked["words"], asked["load_format"])
    support, held = _support(base, asked["cross_built"]), {}
    for name, source in json.loads((CONTEXT / SOURCES).read_text()).items():
        with lora.naming(name):
            adapter = lora.read(CONTEXT / name)
            switches = fit.check(adapter, base, support)
        digest = sha256(CONTEXT / name / SUMS)
        path = f"{adapters.FOLDER}/{digest[:16]}-{name}"
        shutil.copytree(CONTEXT / name, f"{LAYER}{path}")
        held[name] = adapters.Held(
            source, digest, path, adapter.rank, switches, fit.has_fused_experts(adapter)
        )
        print(f"{name} fits: rank {adapter.rank}, {len(adapter.changes)} modules")
    Path(f"{LAYER}{adapters.RECORD}").write_text(adapters.record_text(held))
    make_reproducible(LAYER)
