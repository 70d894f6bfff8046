"""Small models with seeded random weights.

`python THIS NAME FOLDER` writes one, and `python THIS NAME < ANSWERS` compares a server's answers with transformers.
"""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

_COMMON = {
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 4096,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "native": lambda: transformers.Qwen3Config(**_COMMON),
    "llama": lambda: transformers.LlamaConfig(**_COMMON, max_position_embeddings=32768),
    "qwen2": lambda: transformers.Qwen2Config(**_COMMON),
    "gemma": lambda: transformers.GemmaConfig(**_COMMON, max_position_embeddings=32768),
    "mxfp4": lambda: transformers.GptOssConfig(**_COMMON, num_local_experts=32, num_experts_per_tok=4),
}
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_UNQUANTIZED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@torch.no_grad()
def build(name):
    """The model in float32, and the tensors of a checkpoint that holds exactly the same numbers."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        CONFIGS[name](), experts_implementation="eager"
    ).eval()
    tensors = {}
    for key, weight in model.named_parameters():
        if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 121, blocks.shape[:-1], dtype=torch.uint8)
            values = _E2M1[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()]
            weight.copy_((values * 2 ** (scales[..., None] - 127.0)).flatten(-2).transpose(1, 2))
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        else:
            # A wide spread of logits keeps the likeliest tokens and experts apart.
            spread = 3 if "lm_head" in key or "router" in key else 1
            drawn = torch.randn(weight.shape) * spread * weight.shape[-1] ** -0.5
            tensors[key] = (drawn + ("norm" in key)).bfloat16()
            weight.copy_(tensors[key])
    return model, tensors


def write(name, folder):
    model, tensors = build(name)
    config = json.loads(model.config.to_json_string()) | {
        "architectures": [type(model).__name__],
        "dtype": "bfloat16",
    }
    if name == "mxfp4":
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": _UNQUANTIZED}
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens([f"<{number}>" for number in range(257, _COMMON["vocab_size"])])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in folder.iterdir():
        file.chmod(0o644)


@torch.no_grad()
def errors(name, answers):
    """Mean distances from float32's log-probabilities: the server's, bfloat16's, and those after another prompt."""
    model = build(name)[0].to("cuda" if torch.cuda.is_available() else "cpu")

    def scores(shift=0):
        found = []
        for each in answers:
            prompt, tokens = (
                [token + shift for token in each["prompt"][:-1]] + each["prompt"][-1:],
                each["tokens"],
            )
            logits = model(torch.tensor([prompt + tokens], device=model.device)).logits[
                0, len(prompt) - 1 : -1
            ]
            found += logits.float().log_softmax(-1)[range(len(tokens)), tokens].tolist()
        return torch.tensor(found)

    exact, others = scores(), {"wrong prompt": scores(shift=1)}
    for weight in model.parameters():  # The rotary frequencies are buffers, and stay in float32.
        weight.data = weight.data.bfloat16()
    others |= {
        "bfloat16": scores(),
        "server": torch.tensor([x for each in answers for x in each["logprobs"]]),
    }
    return {label: (values - exact).abs().mean().item() for label, values in others.items()}


if __name__ == "__main__":
    if sys.argv[2:]:
        write(sys.argv[1], Path(sys.argv[2]))
    else:
        print(json.dumps(errors(sys.argv[1], json.load(sys.stdin))))
