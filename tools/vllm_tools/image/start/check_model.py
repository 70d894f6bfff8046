"""Start-up checks of the model's files, where they are at hand: in a folder, or in the Hugging Face cache."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder

from vllm_tools.image.start.findings import Start, problem
from vllm_tools.image.start.system import nearest_existing
from vllm_tools.spec.findings import Finding

_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
_SETTINGS = (".json", ".jinja", ".model", ".txt")
_AUDIO_ARCHITECTURE = re.compile("ASR|Asr|Audio|Canary|Kimia|Speech|Transcri|Ultravox|Voxtral|Whisper")
_AUDIO_SETTINGS = ("audio_config", "num_mel_bins", "sound_config")
# vLLM decodes with either of these modules of its audio extra.
_DECODERS = ("soundfile", "av")


def locate(start: Start) -> str | None:
    """The model's folder or file. The path may be one that this user cannot reach."""
    if start.model.startswith(("/", "./", "../")) or os.path.exists(start.model):
        return start.model
    hub = start.options.get("download-dir") or start.hub
    repository = f"{hub}/models--{start.model.replace('/', '--')}"
    if not start.model or not (start.offline or os.path.isdir(repository)):
        return None
    revision = start.options.get("revision") or "main"
    with suppress(OSError), open(f"{repository}/refs/{revision}", "rb") as file:
        revision = os.fsdecode(file.read()).strip()
    return f"{repository}/snapshots/{revision}"


def readable_weights(start: Start) -> Iterator[Finding]:
    if not (path := locate(start)):
        return
    nearest = nearest_existing(path)
    reached = nearest == os.path.abspath(path)
    if os.path.isdir(nearest) and not os.access(nearest, os.X_OK | (os.R_OK if reached else 0)):
        yield _unreadable(start, path, nearest, fatal=True)
        return
    if not reached:
        return  # vLLM downloads it, or reports that it is missing.
    files = [f"{path}/{name}" for name in sorted(os.listdir(path))] if os.path.isdir(path) else [path]
    weights = [file for file in files if file.endswith(_WEIGHTS)]
    needed = weights + [file for file in files if file.endswith(_SETTINGS)]
    if not (blocked := [file for file in needed if not os.access(file, os.R_OK)]):
        return
    # A folder may hold files that vLLM never opens, so only the loss of all weights is an error.
    fatal = bool(weights) and set(weights) <= set(blocked) and start.options.get("load-format") != "dummy"
    target = os.path.realpath(blocked[0])
    obstacle = nearest_existing(target)
    if obstacle == target or not os.access(obstacle, os.X_OK):
        yield _unreadable(start, path, obstacle, fatal)
    elif path == start.model:  # In the cache, the Hub's client downloads a missing file again.
        yield problem(
            f"{blocked[0]} is a link to {target}, which is not in this container.",
            "mount the whole Hugging Face cache and give the model's name, or copy the folder with `cp -rL`.",
            fatal,
        )


def _unreadable(start: Start, model: str, obstacle: str, fatal: bool) -> Finding:
    owner = os.stat(obstacle)
    if obstacle == "/root":
        fix = "mount the model outside /root"
    else:
        fix = start.advice(
            "make the files readable on the host with `chmod -R a+rX FOLDER`",
            f"make the files readable with `chmod -R a+rX FOLDER`, add their group ({owner.st_gid}) to "
            "securityContext.supplementalGroups if it may read them",
        )
    return problem(
        f"User {start.uid} cannot read the model in {model}: {obstacle} belongs to "
        f"{owner.st_uid}:{owner.st_gid} and has mode {owner.st_mode & 0o777:o}.",
        f"{fix}, or {start.run_as(owner.st_uid)}.",
        fatal,
    )


def audio_extra(start: Start) -> Iterator[Finding]:
    if not (path := locate(start)) or "language-model-only" in start.options:
        return
    try:
        with open(f"{path}/config.json", "rb") as file:
            config = json.load(file)
    except (OSError, ValueError):
        return  # vLLM downloads it, or reports what is wrong with it.
    folders = [*start.import_path, start.site]
    if _takes_audio(config) and not any(PathFinder.find_spec(name, folders) for name in _DECODERS):
        yield problem(
            f"{start.model} takes audio, and this image lacks vLLM's audio extra. Requests with audio will "
            'fail with "Invalid or unsupported audio file".',
            "rebuild with `vllm-images build --extra audio`, or run `vllm-add 'vllm[audio]'` as root in a "
            "derived image.",
        )


def _takes_audio(config: object) -> bool:
    """Models that combine several others nest their settings."""
    if not isinstance(config, dict):
        return False
    if any(map(config.get, _AUDIO_SETTINGS)) or _AUDIO_ARCHITECTURE.search(str(config.get("architectures"))):
        return True
    return any(map(_takes_audio, config.values()))
