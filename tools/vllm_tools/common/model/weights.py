"""The weights that vLLM loads from one folder, which often holds them in several formats."""

import posixpath
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from vllm_tools.common.model.contents import Locate, bad_model, read_json


class Format(NamedTuple):
    pattern: str
    index_file: str = ""


MISTRAL = Format("consolidated*.safetensors", "consolidated.safetensors.index.json")
_USUAL = (
    Format("*.safetensors", "model.safetensors.index.json"),
    Format("*.bin", "pytorch_model.bin.index.json"),
    Format("*.pt"),
)
# In the order that vLLM tries them. Saving a sharded state leaves the original's index behind.
_FORMATS = {
    "auto": (MISTRAL, *_USUAL),
    "mistral": (MISTRAL,),
    "npcache": _USUAL[1:],
    "pt": _USUAL[2:],
    **dict.fromkeys(
        ("sharded_state", "runai_streamer_sharded"), (Format("*-part-*.safetensors"), Format("*.safetensors"))
    ),
}
_OF_TRAINING = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|adapter_model)\b.*")
_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d+)\.\w+)")


def formats(load_format: str) -> tuple[Format, ...]:
    return _FORMATS.get(load_format, _USUAL)


def _check_numbers(shards: set[str]) -> None:
    """Without an index, only their names say how many shards there are. Some models count from 0."""
    for start, number, end, count in (found.groups() for found in map(_NUMBERED.fullmatch, shards) if found):
        first = 0 if f"{start}{0:0{len(number)}}{end}" in shards else 1
        for each in range(first, first + int(count)):
            if (name := f"{start}{each:0{len(number)}}{end}") not in shards:
                raise bad_model(f"the model lacks its shard {name}")


def in_format(names: Collection[str], folder: str, kind: Format, locate: Locate) -> set[str]:
    """The weights with their index. `folder` is empty, or ends with a slash."""
    own = {name.removeprefix(folder) for name in names if name.startswith(folder)}
    found = {
        name
        for name in own
        if "/" not in name and fnmatchcase(name, kind.pattern) and not _OF_TRAINING.match(name)
    }
    if kind != MISTRAL:
        found = {name for name in found if not fnmatchcase(name, MISTRAL.pattern)}
    # A download that leaves out a format often keeps its index.
    if kind.index_file not in own or (kind != _USUAL[0] and not found):
        _check_numbers(shards := {folder + name for name in found})
        return shards
    index = folder + kind.index_file
    places = read_json(index, locate(index)).get("weight_map")
    if not places or not isinstance(places, dict):
        raise bad_model(f"the model's {index} is damaged: it has no weight_map")
    shards = {posixpath.normpath(f"{folder}{name}") for name in places.values()}
    if missing := sorted(shards.difference(names)):
        raise bad_model(
            f"the model lacks {missing[0]}, which {index} names",
            "download the model again, or delete that index if it is left over from other weights",
        )
    return {index, *shards}


def first_of(names: Collection[str], folder: str, kinds: Collection[Format], locate: Locate) -> set[str]:
    return next(filter(None, (in_format(names, folder, kind, locate) for kind in kinds)), set())
