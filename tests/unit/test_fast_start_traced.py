"""Which models of the Transformers backend are saved, and under which key, on a miniature of vLLM's decorator."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from vllm_tools.image.start.commands import CODE_KEY
from vllm_tools.image.start.fast import traced

LLAMA = "transformers.models.llama.modeling_llama"


class Tensor(SimpleNamespace):
    dtype = "bfloat16"

    def stride(self):
        return (1,)


@pytest.fixture
def vllm(monkeypatch):
    """Its modules' contents, in one namespace."""

    class Wrapper:
        def __init__(self):
            self.compiled = self.forward.__func__

    module = ModuleType("vllm")
    vars(module).update(
        TorchCompileWithNoGuardsWrapper=Wrapper, Tensor=Tensor, _model_hash_key=lambda _: "own"
    )
    vars(module).update(VLLM_USE_AOT_COMPILE=True, VLLM_USE_MEGA_AOT_ARTIFACT=True)
    for name in ("torch", "vllm.envs", "vllm.compilation.wrapper", "vllm.compilation.decorators"):
        monkeypatch.setitem(sys.modules, name, module)
    traced.save_models()
    return module


def make(vllm, module=LLAMA, stages=1, draft=None, lora=None, multimodal=False, allowed=False, **attributes):
    class LlamaModel(vllm.TorchCompileWithNoGuardsWrapper):
        __module__ = module

        def __call__(self):
            return self._allow_aot_compile and vllm._model_hash_key(self.forward)

        def forward(self, number):
            return number + 1

        def named_modules(self):
            return [("", self)]

        def save_aot_compiled_function(self):
            pass

    model = LlamaModel.__new__(LlamaModel)
    model.vllm_config = SimpleNamespace(
        parallel_config=SimpleNamespace(pipeline_parallel_size=stages),
        model_config=SimpleNamespace(is_multimodal_model=multimodal),
        speculative_config=draft,
        lora_config=lora,
    )
    vars(model).update(_forward_pre_hooks={}, _forward_hooks={}, _buffers={}, _allow_aot_compile=allowed)
    vars(model).update({"_parameters": {"scales": Tensor(shape=(8,))}, "eps": 1e-5} | attributes)
    model.__init__()
    return model


def test_a_known_model_is_compiled_through_a_function_with_no_closure(vllm, capsys):
    model = make(vllm)
    assert model() == make(vllm)() != "own"
    assert model.compiled is not model.forward.__func__
    assert (model.compiled.__closure__, model.compiled(model, number=1)) == (None, 2)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "change",
    [{"eps": 1e-6}, {"_parameters": {"scales": Tensor(shape=(4,))}}, {"_forward_hooks": {3: print}}],
)
def test_another_layout_has_another_key(vllm, change):
    assert make(vllm, **change)() != make(vllm)()


def test_other_code_has_another_key(vllm, monkeypatch):
    before = make(vllm)()
    monkeypatch.setenv(CODE_KEY, "changed")
    assert make(vllm)() != before


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"module": "transformers_modules.remote.modeling_llama"}, "its class is not among"),
        ({"stages": 2}, "pipeline stages"),
        ({"draft": "eagle"}, "speculative decoding"),
        ({"lora": "rank 8"}, "LoRA"),
        ({"multimodal": True}, "multimodal"),
        ({"vllm_config": None}, "laid out differently"),
    ],
)
def test_any_other_model_is_traced_and_the_log_says_why(vllm, capsys, options, said):
    model = make(vllm, **options)
    assert (model(), model.compiled) == (False, model.forward.__func__)
    assert said in capsys.readouterr().err


def test_the_users_variable_and_a_renamed_key_are_respected(vllm, capsys, monkeypatch):
    monkeypatch.setattr(traced, "_KEY", "_renamed")
    assert not make(vllm)()
    vllm.VLLM_USE_MEGA_AOT_ARTIFACT = False
    assert not make(vllm)()
    first, second = capsys.readouterr().err.splitlines()
    assert ("in another way" in first, "a variable" in second) == (True, True)


def test_a_model_that_vllm_saves_itself_keeps_its_key(vllm, capsys):
    make(vllm)
    assert make(vllm, allowed=True)() == make(vllm, "vllm.models.qwen3", allowed=True)() == "own"
    assert capsys.readouterr().err == ""


def test_the_log_says_when_the_model_was_not_saved(vllm, capsys, tmp_path):
    make(vllm, _aot_compilation_path=tmp_path).save_aot_compiled_function()
    assert capsys.readouterr().err == ""
    make(vllm, _aot_compilation_path=tmp_path / "model").save_aot_compiled_function()
    assert "vLLM has not saved it" in capsys.readouterr().err
