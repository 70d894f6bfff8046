"""Which of a model's files go into an image.

A folder may hold anything, so only what the model refers to is taken from it. A repository was published as the
model, so everything is taken from it but other formats of the weights, and media.
"""

import posixpath
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from vllm_tools.common.model import SUMS, lock, lora, weights, whole
from vllm_tools.common.model.contents import SETTINGS, TOKENIZER, WEIGHTS, Locate, bad_model
from vllm_tools.common.model.wanted import Wanted

_LICENCE = re.compile(r"(licen[cs]e|notice|use_policy)([-_]\w+)?(\.md|\.txt)?", re.IGNORECASE)
# What single models load beside their weights.
_HEADS = re.compile(r"(mtp|readout|joint_head)\.safetensors|(\w+_linear|mask_embedding)\.pt")
_SUBFOLDERS = ("speech_tokenizer", "whisper-large-v3")
_ADAPTER = re.compile(r"adapter_(config\.json|model\.(safetensors|bin))")
_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
_DATA_IN_CODE = re.compile(
    r"""["']([\w./-]*(?:vocab|merges|config)[\w.-]*\.(?:json|txt)|[\w./-]+\.(?:np[yz]|pth?|bin|safetensors))["']"""
)

_OTHER_FORMAT = re.compile(
    r"(original|metal|onnx|openvino|coreml|mlx|gguf|checkpoint-\d+)/.*|.*\.(mlpackage|mlmodelc)/.*"
    r"|.*\.(ckpt|h5|keras|msgpack|onnx|onnx_data(_\d+)?|ot|tflite|mlmodel|nemo|pte|llamafile|engine)"
)
_MEDIA = re.compile(
    r".*\.(a?png|jpe?g|gif|webp|bmp|tiff?|svg|ico|avif|pdf|mp[34]|m4a|mov|avi|mkv|webm|wav|flac|ogg|opus)",
    re.IGNORECASE,
)
_WHOLE_MODEL = re.compile(r"(model|consolidated).*|.*-\d+-of-\d+\..*")


def _directly_in(names: Iterable[str], folder: str, *patterns: re.Pattern[str]) -> set[str]:
    own = (name.removeprefix(folder) for name in names if name.startswith(folder))
    return {folder + name for name in own if "/" not in name and any(p.fullmatch(name) for p in patterns)}


def _code(names: Collection[str], modules: Iterable[str], locate: Locate) -> set[str]:
    """These Python files, those of the model that they import, and the data files that they name."""
    taken: set[str] = set()
    waiting = [name for name in modules if name in names]
    while waiting:
        taken.add(name := waiting.pop())
        text = locate(name).read_text(errors="replace") if name.endswith(".py") else ""
        paths = _DATA_IN_CODE.findall(text)
        for dots, module, members in _IMPORT.findall(text):
            base = "../" * (len(dots) - 1) + (module.replace(".", "/") or ".")
            paths += [
                f"{base}.py",
                *(f"{base}/{each}.py" for each in ("__init__", *re.findall(r"\w+", members))),
            ]
        found = {posixpath.normpath(posixpath.join(posixpath.dirname(name), path)) for path in paths}
        waiting += found.intersection(names) - taken
    return taken


def _beside_weights(names: Collection[str], folder: str, locate: Locate) -> set[str]:
    taken = _directly_in(names, folder, SETTINGS, TOKENIZER, _LICENCE, _HEADS, _ADAPTER)
    taken |= _directly_in(names, f"{folder}additional_chat_templates/", re.compile(r".+\.jinja"))
    return taken | _code(names, (module for _, module in whole.remote_code(taken, locate)), locate)


def _from_folder(names: Collection[str], locate: Locate, want: Wanted) -> set[str]:
    taken = _beside_weights(names, "", locate)
    if not any("lora" in place and path == "." for place, path in want.named):
        taken -= _directly_in(names, "", _ADAPTER)
    for path in {*_SUBFOLDERS, *(path for _, path in (*want.named, *whole.parts(names, locate)))} - {"."}:
        taken |= _code(names, [path], locate) | _beside_weights(names, f"{path}/", locate)
        taken |= weights.first_of(names, f"{path}/", weights.formats("auto"), locate)
    return taken


def _from_repository(names: Collection[str], locate: Locate) -> set[str]:
    names = {name for name in names if not (_OTHER_FORMAT.fullmatch(name) or _MEDIA.fullmatch(name))}
    taken = {name for name in names if not name.endswith((*WEIGHTS, ".index.json"))}
    for folder in {name[: name.rfind("/") + 1] for name in names}:
        taken |= _directly_in(names, folder, _HEADS, _ADAPTER)
        if folder:
            taken |= weights.first_of(
                names, folder, (*weights.formats("auto"), weights.Format("*.pth")), locate
            )
    heads = _directly_in(names, "", re.compile(r".*\.safetensors"))
    taken |= {name for name in heads if not _WHOLE_MODEL.fullmatch(name)}
    return taken | _code(names, (module for _, module in whole.remote_code(taken, locate)), locate)


def _main_weights(names: Collection[str], locate: Locate, want: Wanted) -> set[str]:
    # vLLM picks Mistral's tokenizer and configuration where it sees Mistral's weights, whichever it loads.
    found = weights.first_of(names, "", weights.formats(want.load_format), locate)
    return found and found | weights.in_format(names, "", weights.MISTRAL, locate)


def _refusal(names: Collection[str], want: Wanted) -> Exception:
    """Says what the files are, if they are not a model that vLLM loads."""
    if "adapter_config.json" in names:
        return bad_model(
            "this is a LoRA adapter (adapter_config.json), and not a whole model",
            "name its base model as the model, and add this with --adapter NAME=SOURCE or under [model.adapters]",
        )
    if gguf := sorted(name for name in names if name.endswith(".gguf")):
        return bad_model(
            f"this is a GGUF model ({gguf[0]}), and vLLM loads safetensors from a model's folder",
            "name the model that it was converted from, or mount the file when the container runs",
        )
    if whole.CONFIGS.isdisjoint(names):
        below = sorted(posixpath.dirname(name) for name in names if name.endswith("/config.json"))
        return bad_model(
            "the model has neither config.json nor params.json",
            "name a model, or the folder that has its configuration and weights"
            + (f", such as its {below[-1]}" if below else ""),
        )
    patterns = ", ".join(kind.pattern for kind in weights.formats(want.load_format))
    return bad_model(
        f"the model has no weights that vLLM loads ({patterns})",
        "choose a model that has safetensors, or name its files with --model-include",
    )


def select(names: Collection[str], locate: Locate, want: Wanted, is_repository: bool) -> list[str]:
    """The files to take, of all the model's `names`. Refuses a model that is not whole."""
    names = {name for name in names if name not in (SUMS, lock.NAME)}
    if want.is_adapter:
        return sorted(lora.files(names, locate) | _directly_in(names, "", _LICENCE))
    chosen = set()
    for pattern in want.include:
        if not (matches := {name for name in names if fnmatchcase(name, pattern)}):
            raise bad_model(
                f"no file of the model matches {pattern}", "correct that pattern, or leave it out"
            )
        chosen |= matches
    names = {name for name in names if "/." not in f"/{name}"}
    if whole.CONFIGS.isdisjoint(names) or not (chosen := chosen | _main_weights(names, locate, want)):
        raise _refusal(names, want)
    chosen |= _from_repository(names, locate) if is_repository else _from_folder(names, locate, want)
    whole.check(chosen, locate, want)
    return sorted(chosen)


def listing(names: Iterable[str]) -> str:
    """The names on one line, with a model's shards as one pattern."""
    return ", ".join(dict.fromkeys(re.sub(r"-\d+(?=-of-\d+\.)", "-*", name) for name in names))
