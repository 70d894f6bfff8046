"""Chooses the files of a warm run that go into the image."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from vllm_tools.image.start.warm import FORMAT, MODULES, RUNS
from vllm_tools.spec.errors import ToolError

_LEFT_OUT = re.compile(
    r".*(\.lock|\.tmp|/locks/.*)"
    r"|.*/cache_key_factors\.json"  # It lists the VLLM_* variables for people to read, and vLLM never opens it.
    r"|(xdg|triton-home)/.*"  # Downloads.
    r"|flashinfer/.*(/cubins/.*|\.log)"  # Its downloads and its log.
    # ninja would build these again in another folder. CuTe DSL's kernels need no ninja.
    r"|torch-extensions/.*|flashinfer/.*/(generated/|cached_ops/(?![^/]*cute_dsl/)).*"
)
_BUILT_MODULE = re.compile(r"^(flashinfer/.*)/cached_ops/([^/]+)/\2\.so$")
# Inductor's C++ and numba's code are compiled for the CPU at hand. The host code of a GPU's kernels is not.
_FOR_THIS_CPU = re.compile(r".*\.main\.\w+|numba/.*")
# Libraries, kernels, tuning results and saved models. A cubin proves nothing: a saved model unpacks those too.
_COMPILED = re.compile(r".*(\.so|\.llir|\.nbc|\.best_config|/model)")


def _files(caches: Path, cpu: str) -> Iterator[tuple[Path, str]]:
    """Each file, and its name in the store."""
    for path in sorted(caches.rglob("*")):
        if path.is_file() and not path.is_symlink():
            name = _BUILT_MODULE.sub(rf"\1/{MODULES}/\2/\2.so", path.relative_to(caches).as_posix())
            yield path, f"{cpu}/{name}" if _FOR_THIS_CPU.fullmatch(name) else name


def gather(caches: Path, cpu: str, stored: Path, layer: Path, private: Iterable[str]) -> None:
    """Copy what the image does not have yet. No file may hold one of the `private` texts."""
    # A client decodes the password in a proxy's URL.
    forbidden = {os.fsencode(form) for text in private for form in (text, unquote(text))}
    for path, name in _files(caches, cpu):
        if _LEFT_OUT.fullmatch(name):
            continue
        content = path.read_bytes()
        if any(text in content for text in forbidden):
            raise ToolError(
                f"the cache file {name} holds a secret or the text of a request",
                "give a token as HF_TOKEN, not as an argument, and switch off any cache of requests",
            )
        if not ((stored / name).is_file() and (stored / name).read_bytes() == content):
            _write(layer / name, content)


def compiled(caches: Path, cpu: str, stored: Path) -> Iterator[str]:
    """What the server has compiled. A file that the launcher copied has the time of the stored one."""
    for path, name in _files(caches, cpu):
        is_copy = (stored / name).is_file() and (stored / name).stat().st_mtime_ns == path.stat().st_mtime_ns
        if _COMPILED.fullmatch(name) and not (is_copy or "/cubins/" in name):  # FlashInfer downloads those.
            yield name


def record(layer: Path, hardware: str, settings: dict[str, str]) -> None:
    text = json.dumps(
        {"format": FORMAT, "hardware": hardware, "settings": settings}, indent=1, sort_keys=True
    )
    _write(layer / RUNS / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.json", text.encode())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
