"""Which LoRA adapters are refused: on their own, and for a model."""

import json
import re
import shlex
from math import prod

import pytest

from support import tiny_model
from support.tiny_model import V_PROJ, write_lora, write_safetensors
from vllm_tools.common.model import fit, lora
from vllm_tools.common.model.fit import Base, Support
from vllm_tools.common.model.folder import chosen_files
from vllm_tools.common.model.tensors import Tensor
from vllm_tools.common.model.wanted import ADAPTER
from vllm_tools.spec.errors import ToolError
from vllm_tools.steps import fit_adapters

SQUARE, WIDE = (4, 4), (8, 4)
Q = "layers.0.self_attn.q_proj"
EXPERTS = "model.layers.0.mlp.experts"
EACH_EXPERT = {f"{EXPERTS}.{n}.{name}_proj": SQUARE for n in (0, 1) for name in ("gate", "up", "down")}
FUSED = {EXPERTS: SQUARE, f"{EXPERTS}.base_layer": WIDE}
MULTIMODAL = {"architectures": ["XForConditionalGeneration"], "vision_config": {}}


def layers(count, shape=SQUARE):
    return {f"model.layers.{number}.self_attn.q_proj": shape for number in range(count)}


def base(modules=None, words="", **config):
    modules = modules or layers(3) | {"model.embed_tokens": (9, 4), "model.layers.0.mlp.up_proj": WIDE}
    tensors = {
        f"{name}.weight": Tensor(shape, 16 * prod(shape), False, bool) for name, shape in modules.items()
    }
    return Base({"architectures": ["XForCausalLM"], "hidden_size": 4} | config, tensors, shlex.split(words))


def packed(name, shape, size, **config):
    tensors = {f"model.{Q}.{name}": Tensor(shape, size * prod(shape), True, bool)}
    return Base({"architectures": ["XForCausalLM"], "quantization_config": config}, tensors)


def taken(folder):
    chosen_files(folder, ADAPTER)
    return lora.read(folder)


def checked(folder, modules, model, support=None, **settings):
    return fit.check(taken(write_lora(folder, modules, **settings)), model, support or Support())


def test_only_what_vllm_loads_is_taken_from_a_training_folder(tmp_path):
    write_lora(write_lora(tmp_path) / "checkpoint-500")
    for name in (
        "optimizer.pt",
        "training_args.bin",
        "adapter_model.bin",
        "README.md",
        "tokenizer.json",
        "LICENSE",
    ):
        (tmp_path / name).write_text("private")
    assert chosen_files(tmp_path, ADAPTER) == ["LICENSE", "adapter_config.json", "adapter_model.safetensors"]
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(ToolError, match="such as its folder checkpoint-500"):
        chosen_files(tmp_path, ADAPTER)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"peft_type": "IA3"}, "peft_type = IA3"),
        ({"bias": "all"}, "bias = all"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights = pissa_niter_4"),
        ({"modules_to_save": ["lm_head"]}, "cannot replace lm_head"),
        ({"r": "8"}, "an r and a lora_alpha above 0"),
        ({"lora_alpha": 0}, "an r and a lora_alpha above 0"),
        ({"r": 1024}, "at most 512"),
        ({"r": 4}, "shapes (8, 128) and (128, 8), and adapter_config.json has r = 4"),
    ],
)
def test_settings_that_vllm_would_not_follow_are_refused(tmp_path, settings, said):
    file = write_lora(tmp_path) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises(ToolError, match=re.escape(said)):
        taken(tmp_path)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda path: path.unlink(), "has no adapter_model.safetensors"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "its adapter_model.safetensors has 84"),
        (lambda path: path.write_text("version https://git-lfs.github.com"), "only a Git LFS pointer"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"F32", b"F16")),
            "cannot be read as tensors",
        ),
        (lambda path: path.write_bytes(path.read_bytes()[:-4096] + bytes(4096)), "would change nothing"),
        (lambda path: write_safetensors(path, {}), "would change nothing"),
        (lambda path: write_safetensors(path, {"m.lora_A.weight": [8, 4]}), "only one of the two factors"),
        (lambda path: write_safetensors(path, {"m.lora_A.default.weight": [8, 4]}), "no factor of a LoRA"),
    ],
)
def test_damaged_or_untrained_weights_are_refused_by_name(tmp_path, damage, said):
    damage(write_lora(tmp_path) / "adapter_model.safetensors")
    with pytest.raises(ToolError, match=f"the adapter mine: .*{said}"), lora.naming("mine"):
        taken(tmp_path)


@pytest.mark.parametrize(
    ("modules", "model"),
    [
        (layers(3), base()),
        (layers(2), base(num_hidden_layers=2)),
        ({"lm_head": (9, 4), "model.embed_tokens": (9, 4)}, base()),
        ({f"model.{Q}": SQUARE}, base({Q: SQUARE})),
        ({Q: SQUARE}, base(words="--runner pooling")),
        ({f"model.language_model.{Q}": SQUARE}, base({f"language_model.model.{Q}": SQUARE}, **MULTIMODAL)),
        ({f"model.{Q}": SQUARE}, base({f"model.language_model.{Q}": SQUARE}, **MULTIMODAL)),
        ({f"model.{Q}": WIDE}, base({"tok_embeddings": (9, 4), "layers.0.attention.wq": WIDE})),
        ({"transformer.h.0.c_fc": WIDE}, base({"h.0.c_fc": WIDE[::-1]}, n_embd=4)),
        (layers(1, (16, 32)), packed("qweight", (4, 16), 32, bits=4)),
        (layers(1, (16, 32)), packed("qweight", (32, 2), 32, bits=4)),
        (layers(1, (16, 32)), packed("weight_packed", (16, 4), 32)),
        (layers(1, (16, 32)), packed("weight", (256, 1), 8)),
        (layers(1, (16, 32)), packed("weight", (16, 32), 8)),
        (EACH_EXPERT, base(EACH_EXPERT)),
        (FUSED, base(EACH_EXPERT)),
    ],
)
def test_an_adapter_fits_the_forms_that_a_model_is_stored_in(tmp_path, modules, model):
    assert checked(tmp_path, modules, model) == []


@pytest.mark.parametrize(
    ("modules", "model", "said"),
    [
        (layers(3, (4, 2)), base(), "of shape (4, 2), and that weight has (4, 4)"),
        ({"model.layers.0.mlp.up_proj": WIDE[::-1]}, base(), "of shape (4, 8), and that weight has (8, 4)"),
        ({"model.embed_tokens": (11, 4)}, base(), "of shape (11, 4)"),
        (layers(1, (16, 64)), packed("qweight", (4, 16), 32, bits=4), "is packed as (4, 16)"),
        (layers(4), base(), "no module model.layers.3.self_attn.q_proj"),
        (layers(3), base(num_hidden_layers=2), "no module model.layers.2.self_attn.q_proj"),
        (layers(2), base(), "has 2 layers, and there is also model.layers.2.self_attn.q_proj"),
        ({"model.layers.0.self_attn.c_attn": SQUARE}, base(), "no module model.layers.0.self_attn.c_attn"),
        ({Q: SQUARE}, base(), f"no module {Q}"),
        ({f"_orig_mod.model.{Q}": SQUARE}, base(), "no module _orig_mod."),
        ({f"model.language_model.{Q}": SQUARE}, base(), "no module model.language_model."),
        (
            {"model.visual.qkv": SQUARE},
            base({"visual.qkv": SQUARE}, **MULTIMODAL),
            "outside the language model",
        ),
        (FUSED, base(), f"no module {EXPERTS}"),
        (dict.fromkeys(FUSED, (8, 8)), base(EACH_EXPERT), "hidden_size is 4"),
        ({f"{EXPERTS}.0.up_proj": SQUARE}, base(EACH_EXPERT), "has only some"),
        (layers(3), base(words="--max-lora-rank 1"), "allow no such LoRA"),
        (layers(3), base(words="--no-enable-lora"), "allow no such LoRA"),
        (layers(3), base(words="--lora-target-modules o_proj"), "--lora-target-modules leaves out"),
    ],
)
def test_an_adapter_that_vllm_would_not_apply_whole_is_refused(tmp_path, modules, model, said):
    with pytest.raises(ToolError, match=re.escape(said)):
        checked(tmp_path, modules, model)


@pytest.mark.parametrize(
    "settings", [{"layers_to_transform": [0, 1]}, {"target_modules": r".*\.[01]\..*q_proj"}]
)
def test_an_adapter_may_say_that_it_is_for_some_layers(tmp_path, settings):
    assert checked(tmp_path, layers(2), base(), **settings) == []


def test_one_kind_of_module_may_end_early(tmp_path):
    keys = {name.replace("q_proj", "k_proj"): shape for name, shape in layers(3).items()}
    assert checked(tmp_path, layers(3) | dict(list(keys.items())[:2]), base(layers(3) | keys)) == []


def test_an_untrained_tower_may_have_another_name(tmp_path):
    model = base(layers(1) | {f"vision_tower.vision_model.encoder.{Q}": SQUARE}, **MULTIMODAL)

    def with_tower(module, is_trained):
        adapter = taken(write_lora(tmp_path, layers(1)))
        factor = Tensor(SQUARE, 256, False, lambda: is_trained)
        adapter.changes[f"model.vision_tower.encoder.{module}"] = lora.Change(factor, factor, False)
        return fit.check(adapter, model, Support())

    assert with_tower(Q, False) == []
    for module, is_trained in ((Q, True), ("unknown", False)):
        with pytest.raises(ToolError, match=r"no module model\.vision_tower"):
            with_tower(module, is_trained)


def test_what_this_vllm_supports_decides(tmp_path):
    head, pattern = {"lm_head": (9, 4)}, {"alpha_pattern": {"q_proj": 4}}
    assert checked(tmp_path, head, base(), Support(embeddings_switch=True)) == [fit.EMBEDDINGS]
    assert checked(tmp_path, layers(3), base(), Support(settings=["alpha_pattern"]), **pattern) == []
    mixed = checked(tmp_path, FUSED, base(EACH_EXPERT), Support(fused_experts=False))
    assert mixed == ["--enable-mixed-moe-lora-format"]
    limited = base(words="--lora-target-modules qkv_proj")
    assert checked(tmp_path, layers(3), limited, Support(packed={"qkv_proj": ["q_proj"]})) == []
    towers = base({"visual.qkv": SQUARE}, "--enable-tower-connector-lora", **MULTIMODAL)
    assert checked(tmp_path, {"visual.qkv": SQUARE}, towers, Support(towers=True)) == []
    with pytest.raises(ToolError, match="does not know alpha_pattern"):
        checked(tmp_path, layers(3), base(), **pattern)
    with pytest.raises(ToolError, match="does not know pre_classifier"):
        checked(tmp_path, layers(3), base(), modules_to_save=["score", "pre_classifier"])
    with pytest.raises(ToolError, match="no LoRA to lm_head"):
        checked(tmp_path, head, base(), Support(embeddings=()))
    with pytest.raises(ToolError, match="supports no LoRA for XForCausalLM"):
        checked(tmp_path, layers(3), base(), Support(lora=False))


def test_a_head_needs_a_classifier_with_room_for_its_labels(tmp_path):
    write_safetensors(write_lora(tmp_path) / lora.WEIGHTS[0], {"base_model.model.score.weight": [3, 4]})
    adapter, kind = taken(tmp_path), {"architectures": ["XForSequenceClassification"]}
    assert fit.check(adapter, base({"score": (2, 4)}, "--max-lora-cls-labels 3", **kind), Support()) == []
    for model, said in (
        (base(), "is no classifier"),
        (base({"score": (3, 8)}, **kind), "that weight has"),
        (base({"score": (2, 4)}, **kind), "record --max-lora-cls-labels 3"),
    ):
        with pytest.raises(ToolError, match=said):
            fit.check(adapter, model, Support())


def test_the_models_shards_are_read_from_all_its_layers(tmp_path, monkeypatch):
    model = tiny_model.write_model(tmp_path / "tiny")
    for number, name in enumerate(tiny_model.LOADED):
        (layer := tmp_path / f"layers/{number}/opt/model").mkdir(parents=True)
        (model / name).rename(layer / name)
    monkeypatch.setattr(fit_adapters, "MODEL", tmp_path / "layers")
    modules = fit_adapters.read_base([], "auto").modules
    assert [modules[name].shape for name in (V_PROJ, "model.layers.1.mlp.down_proj")] == [
        (128, 128),
        (128, 256),
    ]
