"""The names and shapes of the tensors in a file of weights."""

import json
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tools.common.model.contents import bad_model

_CHUNK = 1 << 16


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    bits: int
    """Its whole size."""
    is_packed: bool
    """Whether it holds integers, as quantized weights do."""
    has_values: Callable[[], bool]
    """Whether it is not all zeros. Only this reads more than the file's header."""


def _has_values(path: Path, start: int, end: int) -> bool:
    with open(path, "rb") as file:
        file.seek(start)
        return any(any(file.read(min(_CHUNK, end - at))) for at in range(start, end, _CHUNK))


def _entry(path: Path, data: int, entry: dict[str, Any]) -> Tensor:
    start, end = (data + offset for offset in entry["data_offsets"])
    shape, bits, kind = tuple(map(int, entry["shape"])), 8 * (end - start), entry["dtype"]
    if kind[-2:] in ("16", "32", "64") and bits != prod(shape) * int(kind[-2:]):
        raise ValueError("a tensor's size is not that of its shape")
    return Tensor(shape, bits, kind[0] in "IU", partial(_has_values, path, start, end))


def _of_safetensors(path: Path) -> dict[str, Tensor]:
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: _entry(path, file.tell(), entry) for name, entry in header.items()}


def _of_torch(path: Path) -> dict[str, Tensor]:
    import zipfile

    import torch

    found = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {
        name: Tensor(tuple(each.shape), 8 * each.nbytes, not each.is_floating_point(), each.any)
        for name, each in found.items()
    }


def read(path: Path) -> dict[str, Tensor]:
    """The file has been verified. Any but safetensors needs torch, so only a build can read it."""
    try:
        return _of_safetensors(path) if path.suffix == ".safetensors" else _of_torch(path)
    except Exception as error:  # Unpickling may raise anything.
        said = str(error).partition("\n")[0][:200]
        raise bad_model(f"the model's {path.name} cannot be read as tensors ({said})") from None
