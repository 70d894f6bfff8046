"""Tells a damaged file of a model from a sound one, without reading the weights themselves."""

import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from vllm_tools.spec.errors import ToolError

# Gives a model's file by its name, and may have to download it.
Locate = Callable[[str], Path]

TOKENIZER = re.compile(
    r"(tokenizer|tekken|vocab)\.json|vocab\.txt|[^/]+\.(model|tiktoken|spm)|tokenizer\.model\.v\d+"
)
# The other small files that vLLM, Transformers and Sentence Transformers open by name.
SETTINGS = re.compile(
    r"(config|params|modules|added_tokens|special_tokens_map|weight_names|config_sentence_transformers)\.json"
    r"|(generation|tokenizer|(video_|audio_)?(pre)?processor|(hf_)?quant(ize|ization)?|torchao|adapter|decision"
    r"|joint_head|sentence_[\w-]+)_config\.json|merges\.txt|bpe\.codes|chat_template\.(json|jinja)"
)
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_AGAIN = "download or copy the model again; if it comes from a mirror, repair it there or change HF_ENDPOINT"
# The limit of the safetensors format.
_LARGEST_HEADER = 100_000_000


def bad_model(cause: str, fix: str = _AGAIN) -> ToolError:
    return ToolError(cause, fix, code="bad-model")


def read_json(name: str, path: Path, kind: type = dict) -> Any:
    """As strictly as Transformers reads it, which takes no byte order mark."""
    try:
        found = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise bad_model(
            f"the model's {name} is not readable JSON ({error})", f"save it as plain UTF-8, or {_AGAIN}"
        ) from None
    if not isinstance(found, kind):
        raise bad_model(f"the model's {name} is damaged: it holds the wrong kind of JSON value")
    return found


def _safetensors_size(file: BinaryIO) -> int | None:
    """The size that the file's header gives it, or None if it has no such header."""
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length) if length <= _LARGEST_HEADER else b"")
        ends = [int(tensor["data_offsets"][1]) for name, tensor in header.items() if name != "__metadata__"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return 8 + length + max(ends, default=0)


def _damage(path: Path, is_needed: bool) -> str | None:
    size = path.stat().st_size
    with open(path, "rb") as file:
        start = file.read(256)
        file.seek(0)
        if is_needed and not size:
            return "is empty"
        if is_needed and re.match(rb"\s*<(!doctype html|html)", start, re.IGNORECASE):
            return "is a web page"
        if path.suffix == ".safetensors" and size != (expected := _safetensors_size(file)):
            return f"has {size} of its {expected} bytes" if expected else "has no whole safetensors header"
    # torch.save writes a zip archive, whose directory is at its end, or else a pickle.
    is_torch = start.startswith(b"PK") or re.fullmatch(r"(pytorch|adapter)_model.*\.bin", path.name)
    if (
        path.suffix in WEIGHTS[1:]
        and is_torch
        and not (start.startswith(b"\x80") or zipfile.is_zipfile(path))
    ):
        return "is cut short, or is not a PyTorch file"
    return None


def verify(name: str, path: Path) -> None:
    if not path.exists():
        raise bad_model(f"the model's {name} is a link to nothing", "copy the folder with `cp -rL`")
    if not path.is_file():
        raise bad_model(f"the model's {name} is not a regular file", "put the file itself there")
    is_known = bool(SETTINGS.fullmatch(path.name) or TOKENIZER.fullmatch(path.name))
    try:
        with open(path, "rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise bad_model(
                    f"the model's {name} is only a Git LFS pointer", "run `git lfs pull` in its folder"
                )
    except OSError as error:
        raise bad_model(f"the model's {name} cannot be read: {error.strerror}", "make it readable") from None
    if damage := _damage(path, is_known or path.suffix in WEIGHTS or name.endswith(".index.json")):
        raise bad_model(f"the model's {name} {damage}")
    if is_known and path.suffix == ".json":
        read_json(name, path, object)
