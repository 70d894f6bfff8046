"""Which of a model's files go into an image, and into which layer."""

import json
import os
import shlex
import zipfile

import pytest

from support import tiny_model
from vllm_tools.common.model import WEIGHT_LAYERS, lock
from vllm_tools.common.model.folder import chosen_files
from vllm_tools.common.model.selection import select
from vllm_tools.common.model.wanted import Wanted, wanted
from vllm_tools.plan.model import model_input
from vllm_tools.spec.errors import ToolError
from vllm_tools.steps import model as step

INDEX = "model.safetensors.index.json"
SHARDS = "model-00001-of-00002.safetensors model-00002-of-00002.safetensors"
MISTRAL = f"params.json tekken.json consolidated.safetensors {INDEX} {SHARDS}"
SHARD = tiny_model.LOADED[2]
WEIGHTS = "model.safetensors"
DRAFT = "eagle3/config.json eagle3/model.safetensors"
LORA = "lora/adapter_config.json lora/adapter_model.safetensors"


@pytest.fixture
def taken(tmp_path):
    """The choice among `names`, a configuration and a tokenizer. `files` gives contents, as text or for JSON."""

    def choose(names, arguments="", include=(), files=(), hub=False):
        contents = {INDEX: {"weight_map": dict(enumerate(SHARDS.split()))}, **dict(files)}

        def locate(name):
            content = contents.get(name, {})
            (tmp_path / "file").write_text(content if isinstance(content, str) else json.dumps(content))
            return tmp_path / "file"

        always = {"config.json", "tokenizer.json"}
        want = wanted("a/b", shlex.split(arguments), include)
        return set(select({*always, *names.split(), *dict(files)}, locate, want, hub)) - always

    return choose


@pytest.mark.parametrize("hub", [False, True])
@pytest.mark.parametrize(
    ("kept", "left", "arguments"),
    [
        (f"{WEIGHTS} vocab.txt LICENSE.md", "pytorch_model.bin tf_model.h5 onnx/config.json a.PNG .env", ""),
        ("pytorch_model.bin spiece.model sparse_linear.pt", "training_args.bin optimizer.pt q4.gguf", ""),
        (
            f"{INDEX} {SHARDS} mtp.safetensors",
            "model-00001-of-00009.safetensors original/model.safetensors",
            "",
        ),
        (
            f"{WEIGHTS} chat_template.jinja additional_chat_templates/a.jinja",
            "pytorch_model.bin.index.json",
            "",
        ),
        ("params.json tokenizer.model.v3 consolidated.safetensors", f"{INDEX} {SHARDS}", ""),
        (MISTRAL, "", "--load_format=hf"),
        ("model-rank-0-part-0.safetensors", INDEX, "--load-f sharded_state"),
        (f"{WEIGHTS} {DRAFT}", "eagle3/pytorch_model.bin", """-sc '{"method": "eagle3"}'"""),
        (f"{WEIGHTS} {DRAFT}", "", "--speculative-config.model /opt/model/eagle3/"),
        (f"{WEIGHTS} {LORA}", "lora/optimizer.pt", "--lora-modules x=./lora"),
        (f"{WEIGHTS} {LORA}", "", """--default-mm-loras '{"audio": "lora"}'"""),
        (
            f"{WEIGHTS} t/mine.jinja",
            "",
            "--chat-template t/mine.jinja --tokenizer a/b --generation-config vllm",
        ),
        (WEIGHTS, "", "--chat-template examples/a.jinja --tool-parser-plugin acme.tools --spec-model ngram"),
    ],
)
def test_one_format_is_taken_with_what_the_arguments_name(taken, kept, left, arguments, hub):
    assert taken(f"{kept} {left}", arguments, hub=hub) == set(kept.split())


def test_a_folder_gives_only_what_the_model_refers_to_and_a_repository_the_rest_too(taken):
    files = {
        "config.json": {"auto_map": {"AutoModel": "modeling_x.X", "AutoTokenizer": ["words.T", None]}},
        "modeling_x.py": "from .layers import A\nfrom . import (\n  ops,\n)\nimport train\nload('mel.npz')",
        "layers.py": "from .modeling_x import X",
        "modules.json": [{"path": ""}, {"path": "dense"}, {"path": "2_N", "type": "models.Normalize"}],
    }
    referred = f"{WEIGHTS} words.py ops.py mel.npz dense/config.json dense/pytorch_model.bin"
    others = (
        f"hf_token.txt train.json train.py wandb_config.json 2024_customers/a.json README.md {DRAFT} {LORA}"
    )
    expected = {*referred.split(), *files} - {"config.json"}
    assert taken(f"{referred} {others}", files=files) == expected
    assert taken(f"{referred} {others}", files=files, hub=True) == expected | set(others.split())


def test_a_pattern_takes_more_files_and_weights_of_another_format(taken):
    assert taken(f"{WEIGHTS} audio/a.bin", include=["audio/*"]) == {WEIGHTS, "audio/a.bin"}
    assert taken("q4.gguf q8.gguf", include=["q4.gguf"]) == {"q4.gguf"}
    with pytest.raises(ToolError, match="matches adio/"):
        taken(WEIGHTS, include=["adio/*"])


@pytest.mark.parametrize("hub", [False, True])
@pytest.mark.parametrize(
    ("names", "arguments", "said"),
    [
        ("q4.gguf", "", r"a GGUF model \(q4.gguf"),
        ("adapter_config.json adapter_model.safetensors", "", "a LoRA adapter"),
        ("tf_model.h5", "", "no weights that vLLM loads"),
        (f"{INDEX} {SHARDS.split()[0]}", "", "lacks model-00002-of-00002"),
        (f"{INDEX} pytorch_model.bin", "", "lacks model-00001-of-00002"),
        (SHARDS.split()[1], "", "lacks its shard model-00001-of-00002"),
        (WEIGHTS, "--revis v2", "NAME@REVISION"),
        (WEIGHTS, "c/d", "must be options"),
        (WEIGHTS, "--seed 1 c/d", "must be options"),
        (WEIGHTS, "'--seed 1'", "--seed and its value in one word"),
        (WEIGHTS, "--config a.yaml", "name a --config file"),
        (WEIGHTS, "--tokenizer c/d", "--tokenizer names c/d"),
        (WEIGHTS, "--tokenizer ../other", "names ../other"),
        (WEIGHTS, "--chat-template /home/me/t.jinja", "--chat-template names /home/me"),
        (WEIGHTS, "--hf-config c/d", "--hf-config-path names c/d"),
        (WEIGHTS, "--spec-model c/d", "names c/d"),
        (WEIGHTS, """--speculative_config='{"model": "c/d"}'""", "names c/d"),
        (WEIGHTS, "-sc.subfolder draft", "names draft"),
        (f"{WEIGHTS} {LORA}", "--lora-modules x=lora y=c/d", "names c/d"),
        (WEIGHTS, """--lora-modules '{"name": "x", "path": "c/d"}'""", "names c/d"),
        (WEIGHTS, "--hf-overrides.text_model_id c/d", "names c/d"),
        (WEIGHTS, """--hf-overrides '{"auto_map": {"AutoModel": "c/d--m.M"}}'""", "names c/d--"),
    ],
)
def test_what_could_not_be_served_from_the_image_is_refused(taken, names, arguments, said, hub):
    with pytest.raises(ToolError, match=said):
        taken(names, arguments, hub=hub)


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("config.json", {"auto_map": {"AutoModel": "c/d--m.M"}}, "another repository, c/d,"),
        ("tokenizer_config.json", {"auto_map": ["c/d--t.T", None]}, "tokenizer_config.json names code in"),
        ("config.json", {"auto_map": {"AutoModel": "m.M"}}, "names m.py"),
        ("config.json", {"speculators_config": {"verifier": {"name_or_path": "c/d"}}}, "a speculator"),
        ("config.json", {"text_model_id": "c/d"}, "text_model_id in config.json names c/d"),
        ("modules.json", [{"path": "2_Dense"}], "modules.json names 2_Dense"),
        ("modules.json", {}, "modules.json is damaged"),
    ],
)
def test_a_configuration_that_names_what_the_model_lacks_is_refused(taken, file, content, said):
    with pytest.raises(ToolError, match=said):
        taken(WEIGHTS, "--trust-remote-code", files={file: content})


def test_code_in_another_repository_passes_only_if_it_is_not_trusted(taken):
    files = {"config.json": {"auto_map": {"AutoModel": "c/d--m.M"}}}
    assert taken(WEIGHTS, "--no-trust-remote-code", files=files) == {WEIGHTS}
    with pytest.raises(ToolError, match="another repository"):
        taken(WEIGHTS, files=files)


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key hunter2"],
        ["--api_key=hunter2"],
        ["--hf-tok", "hunter2"],
        ["--otlp-traces-endpoint", "https://me:hunter2@example.test"],
        ["--chat-template", "{{ 'https://me:hunter2@example.test' }}"],
    ],
)
def test_a_secret_in_plain_docker_builds_arguments_is_refused_and_not_shown(tmp_path, words):
    with pytest.raises(ToolError) as raised:
        model_input({"MODEL": "a/b", "MODEL_ARGS": shlex.join(words), "MODEL_INCLUDE": ""}, tmp_path)
    assert raised.value.code == "credentials-in-argument"
    assert "hunter2" not in raised.value.report()


def test_ordinary_arguments_are_no_secrets():
    assert wanted("a/b", ["--max-num-batched-tokens", "8", "--chat-template", "{% set key = a %}"], []) == (
        Wanted("auto", [], [])
    )


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def replaced(make):
    return lambda path: (path.unlink(), make(path))


@pytest.mark.parametrize(
    ("file", "damage", "said"),
    [
        (SHARD, cut, "has 657399 of its 657408 bytes"),
        (SHARD, lambda path: path.write_bytes(b""), "is empty"),
        (SHARD, lambda path: path.write_bytes(bytes(99)), "has no whole safetensors header"),
        (SHARD, lambda path: path.write_text("<!DOCTYPE html>Sign in"), "is a web page"),
        (
            SHARD,
            lambda path: path.write_text("version https://git-lfs.github.com/"),
            "is only a Git LFS pointer",
        ),
        (INDEX, cut, "is not readable JSON"),
        ("tokenizer.json", cut, "is not readable JSON"),
        ("config.json", lambda path: path.write_text("{}", "utf-8-sig"), "is not readable JSON"),
        ("config.json", lambda path: path.write_text("[" * 200_000), "is not readable JSON"),
        ("tokenizer.json", replaced(lambda path: path.symlink_to("gone")), "is a link to nothing"),
        ("tokenizer.json", replaced(os.mkfifo), "is not a regular file"),
    ],
)
def test_a_damaged_file_is_refused_by_its_name(tmp_path, file, damage, said):
    assert chosen_files(tiny_model.write_model(tmp_path), Wanted()) == tiny_model.LOADED
    damage(tmp_path / file)
    with pytest.raises(ToolError, match=f"{file} {said}"):
        chosen_files(tmp_path, Wanted())


def test_a_dockerignore_hides_files_and_pytorchs_weights_are_checked_too(tmp_path):
    with zipfile.ZipFile(tiny_model.write_model(tmp_path) / "pytorch_model.bin", "w") as archive:
        archive.writestr("data.pkl", "weights")
    (tmp_path / ".dockerignore").write_text("# shards\r\n**/model*\r\n/token*\r\n!tokenizer.json\r\n")
    assert chosen_files(tmp_path, Wanted()) == ["config.json", "pytorch_model.bin", "tokenizer.json"]
    cut(tmp_path / "pytorch_model.bin")
    with pytest.raises(ToolError, match=r"pytorch_model\.bin is cut short"):
        chosen_files(tmp_path, Wanted())


def test_a_model_needs_a_tokenizer_unless_it_is_served_without(tmp_path):
    (tiny_model.write_model(tmp_path) / "tokenizer.json").unlink()
    assert "config.json" in chosen_files(tmp_path, wanted("a", ["--skip-tokenizer-init"], []))
    with pytest.raises(ToolError, match="has no tokenizer"):
        chosen_files(tmp_path, Wanted())


def test_a_linked_module_is_taken_and_a_link_to_above_is_not_followed(tmp_path):
    model = tiny_model.write_model(tmp_path / "model")
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool/config.json").write_text("{}")
    (model / "modules.json").write_text('[{"path": "1_Pooling"}]')
    (model / "1_Pooling").symlink_to(tmp_path / "pool")
    (model / "above").symlink_to(tmp_path)
    assert set(chosen_files(model, Wanted())) == {"1_Pooling/config.json", "modules.json", *tiny_model.LOADED}


def test_shards_are_spread_evenly_and_small_files_have_their_own_layer():
    placed = step.layers(
        {f"{number}.safetensors": 5 for number in range(3 * WEIGHT_LAYERS)} | {"config.json": 9}
    )
    assert placed.pop("config.json") == 0
    assert sorted(placed.values()) == sorted([*range(1, WEIGHT_LAYERS + 1)] * 3)


def test_other_arguments_do_not_reach_the_models_step(tmp_path):
    def planned(arguments):
        return model_input({"MODEL": "a/b", "MODEL_ARGS": arguments, "MODEL_INCLUDE": ""}, tmp_path)

    assert planned("--max-model-len 1") == planned("") != planned("--load-format hf")
    with pytest.raises(ToolError, match="MODEL_ARGS cannot be read"):
        planned("--chat-template 'a")


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"format": 2}, "lock-too-new"),
        ({"files": {"../a": "0" * 64}}, "bad-lock"),
        ({"files": {"a": "../0"}}, "bad-lock"),
        ({"commit": "main"}, "bad-lock"),
    ],
)
def test_a_lock_that_cannot_be_trusted_is_refused(tmp_path, change, code):
    good = lock.ModelLock("a/b", "0" * 40, {"config.json": "0" * 64}, {})
    (tmp_path / lock.NAME).write_text(good.text())
    assert lock.read_lock(tmp_path) == good
    (tmp_path / lock.NAME).write_text(json.dumps(json.loads(good.text()) | change))
    with pytest.raises(ToolError) as raised:
        lock.read_lock(tmp_path)
    assert raised.value.code == code
