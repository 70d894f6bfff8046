"""A Llama with random weights, small enough that a server's start is all imports, and a Hub that has it."""

import hashlib
import json
import random
import struct
from array import array
from contextlib import contextmanager
from math import prod
from pathlib import Path

from support.loopback import answering

NAME = "acme/tiny-llama"
ARGUMENTS = ["--max-model-len=256", "--max-num-batched-tokens=256", "--kv-cache-memory-bytes=32M"]
_WIDTH, _LAYERS, _VOCABULARY = 128, 2, 258
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": _WIDTH,
    "intermediate_size": 2 * _WIDTH,
    "num_attention_heads": 2,
    "num_hidden_layers": _LAYERS,
    "max_position_embeddings": 512,
    "vocab_size": _VOCABULARY,
    "bos_token_id": 256,
    "eos_token_id": 257,
}


def write_safetensors(path, shapes):
    numbers, header, data = random.Random(path.name), {}, b""
    for name, shape in shapes.items():
        values = array("f", (numbers.gauss(len(shape) == 1, 0.15) for _ in range(prod(shape)))).tobytes()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def _tokenizer():
    """One token for each byte, under the names that a byte-level tokenizer gives them."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [*printable, *range(256, 512 - len(printable))]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 256 + n, "content": text, **flags} for n, text in enumerate(("<s>", "</s>"))],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {chr(code): n for n, code in enumerate(letters)}, "merges": []},
    }


def _layer(number):
    square, wide = [_WIDTH, _WIDTH], [2 * _WIDTH, _WIDTH]
    shapes = {f"self_attn.{letter}_proj": square for letter in "qkvo"}
    shapes |= {"mlp.gate_proj": wide, "mlp.up_proj": wide, "mlp.down_proj": wide[::-1]}
    shapes |= {"input_layernorm": [_WIDTH], "post_attention_layernorm": [_WIDTH]}
    return {f"model.layers.{number}.{name}.weight": shape for name, shape in shapes.items()}


def write_model(folder):
    """Three shards, and files that vLLM does not load."""
    folder.mkdir(parents=True, exist_ok=True)
    table = [_VOCABULARY, _WIDTH]
    ends = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": [_WIDTH]}
    places = {}
    for number, shapes in enumerate([ends, *map(_layer, range(_LAYERS))], 1):
        write_safetensors(shard := folder / f"model-{number:05}-of-00003.safetensors", shapes)
        places |= dict.fromkeys(shapes, shard.name)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": template}
    for name, content in {
        "config.json": _CONFIG,
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": settings,
        "model.safetensors.index.json": {"metadata": {}, "weight_map": places},
        "pytorch_model.bin": "the same weights again",
        "onnx/model.onnx": "and again",
        "README.md": "a model card",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


LOADED = [
    "config.json",
    *(f"model-{number:05}-of-00003.safetensors" for number in (1, 2, 3)),
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
FROM_HUB = ["README.md", *LOADED]


V_PROJ = "model.layers.0.self_attn.v_proj"


def write_lora(folder, modules=None, r=8, **settings):
    """`modules` has the shape of each weight that it changes."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"peft_type": "LORA", "r": r, "lora_alpha": 16, "target_modules": ["v_proj"]} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    shapes = {}
    for module, (rows, columns) in (modules or {V_PROJ: (_WIDTH, _WIDTH)}).items():
        factors = {"lora_A.weight": [r, columns], "lora_B.weight": [rows, r]}
        if module.endswith("embed_tokens"):
            factors = {"lora_embedding_A": [r, rows], "lora_embedding_B": [columns, r]}
        shapes |= {f"base_model.model.{module}.{name}": shape for name, shape in factors.items()}
    write_safetensors(folder / "adapter_model.safetensors", shapes)
    return folder


class Hub(dict):
    """The answers of a Hub, by path. `asked` has the paths that were requested."""

    def __init__(self, name):
        self.name, self.asked = name, []

    def get(self, path, default):
        self.asked.append(path)
        unknown = "RevisionNotFound" if path.startswith(f"/api/models/{self.name}/") else "RepoNotFound"
        return super().get(path.partition("?")[0], (404, {"X-Error-Code": unknown}, b""))

    def add(self, name, folder):
        """Publish the folder as another repository, and return its commit."""
        commit = (other := Hub(name)).publish(folder)
        self.update(other)
        return commit

    def publish(self, folder, read=Path.read_bytes):
        """Make the folder's present content the main branch, and return its commit."""
        files = {p.relative_to(folder).as_posix(): read(p) for p in sorted(folder.rglob("*")) if p.is_file()}
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        commit, tree = hashlib.sha1(repr(digests).encode()).hexdigest(), []
        for name, digest in digests.items():
            content = files[name]
            tree.append({"type": "file", "path": name, "size": len(content), "oid": digest[:40]})
            if name.endswith((".safetensors", ".bin")):
                tree[-1]["lfs"] = {"oid": digest, "size": len(content), "pointerSize": 130}
            else:
                tree[-1]["oid"] = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
            for revision in ("main", commit):
                self[f"/{self.name}/resolve/{revision}/{name}"] = (
                    200,
                    {"X-Repo-Commit": commit, "ETag": digest},
                    content,
                )
        self[f"/api/models/{self.name}/tree/{commit}"] = 200, {}, json.dumps(tree).encode()
        for revision in ("", "/revision/main", f"/revision/{commit}"):
            self[f"/api/models/{self.name}{revision}"] = (
                200,
                {},
                json.dumps({"id": self.name, "sha": commit}).encode(),
            )
        return commit


@contextmanager
def serve_hub(folder, name=NAME, read=Path.read_bytes, **options):
    hub = Hub(name)
    hub.commit = hub.publish(folder, read)
    with answering(hub, **options) as hub.server:
        hub.environment = {"HF_ENDPOINT": hub.server.url, "HF_TOKEN": "", "HF_TOKEN_PATH": "/dev/null"}
        yield hub
