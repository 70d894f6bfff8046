"""Start-up checks of the model's files, where they are at hand: in a folder, or in the Hugging Face cache."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder

from vllm_tools.image.start.findings import Start, problem
from vllm_tools.image.start.system import nearest_existing, within
from vllm_tools.spec.findings import Finding

_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth")
_SETTINGS = (".json", ".jinja", ".model", ".txt")
_AUDIO_ARCHITECTURE = re.compile("ASR|Asr|Audio|Canary|Kimia|Speech|Transcri|Ultravox|Voxtral|Whisper")
_AUDIO_SETTINGS = ("audio_config", "num_mel_bins", "sound_config")
# vLLM decodes with either of these modules of its audio extra.
_DECODERS = ("soundfile", "av")


def locate(start: Start) -> str | None:
    """The model's folder or file. The path may be one that this user cannot reach."""
    if start.model.startswith(("/", "./", "../")) or os.path.lexists(start.model):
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
    if not os.access(path, os.R_OK | (os.X_OK if os.path.isdir(path) else 0)):
        yield from _out_of_reach(start, path, path, fatal=True)
        return
    files = [f"{path}/{name}" for name in sorted(os.listdir(path))] if os.path.isdir(path) else [path]
    weights = [file for file in files if file.endswith(_WEIGHTS)]
    needed = weights + [file for file in files if file.endswith(_SETTINGS)]
    if not (blocked := [file for file in needed if not os.access(file, os.R_OK)]):
        return
    # A folder may hold files that vLLM never opens, so only the loss of all weights is an error.
    fatal = bool(weights) and set(weights) <= set(blocked) and start.options.get("load-format") != "dummy"
    yield from _out_of_reach(start, path, blocked[0], fatal)


def _out_of_reach(start: Start, model: str, path: str, fatal: bool) -> Iterator[Finding]:
    """Why this user cannot read `path`. There is no finding if it is merely missing: vLLM downloads or reports it."""
    target, obstacle = os.path.realpath(path), nearest_existing(path)
    needed = (os.X_OK if os.path.isdir(obstacle) else 0) | (os.R_OK if obstacle == target else 0)
    link = os.path.abspath(path)
    while not os.path.lexists(link):
        link = os.path.dirname(link)
    if not os.access(obstacle, needed):
        yield _unreadable(start, model, obstacle, fatal)
    elif obstacle == target:
        yield problem(
            f"User {start.uid} may not follow the link {link}. Linux refuses another user's link in a folder that "
            "all may write to (fs.protected_symlinks).",
            f"use {os.path.realpath(link)} in its place.",
            fatal,
        )
    elif model == start.model and not os.path.exists(
        link
    ):  # In the cache, the Hub's client downloads it again.
        behind = os.path.realpath(link)
        if within(os.path.abspath(model), link):
            fix = start.advice("mount", folder=behind)
        else:
            fix = "mount the whole Hugging Face cache and give the model's name, or copy the folder with `cp -rL`"
        yield problem(f"{link} is a link to {behind}, which is not in this container.", f"{fix}.", fatal)


def _unreadable(start: Start, model: str, obstacle: str, fatal: bool) -> Finding:
    owner = os.stat(obstacle)
    is_roots = obstacle == "/root"
    fix = "mount the model outside /root" if is_roots else start.advice("readable", gid=owner.st_gid)
    return problem(
        f"User {start.uid} cannot read the model in {model}: {obstacle} belongs to "
        f"{owner.st_uid}:{owner.st_gid} and has mode {owner.st_mode & 0o777:o}.",
        f"{fix}, or {start.advice('as-owner', uid=owner.st_uid)}.",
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
            f"{start.to_get('audio')}, or run `vllm-add 'vllm[audio]'` as root in a derived image.",
        )


def _takes_audio(config: object) -> bool:
    """Models that combine several others nest their settings."""
    if not isinstance(config, dict):
        return False
    if any(map(config.get, _AUDIO_SETTINGS)) or _AUDIO_ARCHITECTURE.search(str(config.get("architectures"))):
        return True
    return any(map(_takes_audio, config.values()))
