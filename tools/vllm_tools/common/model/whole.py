"""Refuses a model that needs more than the files that are taken, since vLLM would fail or fetch it at the start."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence

from vllm_tools.common.model import FOLDER, references
from vllm_tools.common.model.contents import SETTINGS, TOKENIZER, Locate, bad_model, read_json
from vllm_tools.common.model.wanted import Wanted

CONFIGS = frozenset({"config.json", "params.json"})
# PLACE=PATH that need not be in the model: what comes with vLLM, an installed module, and a method's name.
_IN_THE_IMAGE = re.compile(
    r".*=(/opt/venv/|(/(vllm-)?workspace/)?examples/).*|chat-template=template_\w+\.jinja"
    r"|.*plugin=[\w.]+(?<!\.py)|spec.*model=\w+(\.[A-Za-z_]\w*)+|.*method=.*"
)


def remote_code(names: Collection[str], locate: Locate) -> Iterator[tuple[str, str]]:
    """Each settings file with a Python file that its `auto_map` names. One in another repository has "--"."""
    for name in sorted(names):
        folder, base = posixpath.split(name)
        if base.endswith("config.json") and SETTINGS.fullmatch(base):
            classes = read_json(name, locate(name)).get("auto_map") or []
            for entry in classes.values() if isinstance(classes, dict) else [classes]:
                for each in filter(None, entry if isinstance(entry, list) else [entry]):
                    yield name, posixpath.join(folder, f"{str(each).rpartition('.')[0]}.py")


def parts(names: Collection[str], locate: Locate) -> Iterator[tuple[str, str]]:
    """Each folder or other model that the configuration names, after the place that names it."""
    config = read_json("config.json", locate("config.json")) if "config.json" in names else {}
    if config.get("speculators_config"):
        raise bad_model(
            "this is a speculator (speculators_config in config.json), so vLLM would download its main model",
            "make it a subfolder of the main model's folder, and build that with --spec-model SUBFOLDER",
        )
    for key in ("text_model_id", "audio_model_id"):
        if value := config.get(key):
            yield f"{key} in config.json", references.inside(str(value), "")
    for module in read_json("modules.json", locate("modules.json"), list) if "modules.json" in names else ():
        if not isinstance(module, dict):
            raise bad_model("the model's modules.json is damaged: it is not a list of modules")
        if not str(module.get("type")).endswith("Normalize"):  # That module has no files.
            yield "modules.json", posixpath.normpath(str(module.get("path", "")))


def _holds(names: Collection[str], path: str) -> bool:
    return path == "." or any(f"{name}/".startswith(f"{path}/") for name in names)


def _lacks(place: str, path: str, fix: str) -> Exception:
    return bad_model(f"{place} names {path}, which is not among the model's files", fix)


def unmet(names: Collection[str], want: Wanted) -> list[Sequence[str]]:
    """The places in the arguments, with their paths, that name what neither these files nor the image have."""
    return [
        each for each in want.named if not (_holds(names, each[1]) or _IN_THE_IMAGE.fullmatch("=".join(each)))
    ]


def check(names: Collection[str], locate: Locate, want: Wanted) -> None:
    for place, path in unmet(names, want):
        raise _lacks(
            f"--{place}",
            path,
            "put a copy into the model's folder and name that, add it with --model-include if it is there "
            "already, or give the option when the container runs. `hf download --local-dir` makes a folder",
        )
    for place, path in parts(names, locate):
        fix = f"download both with `hf download --local-dir`, one inside the other, and set it to {FOLDER}/SUBFOLDER"
        if place == "modules.json":
            fix = "copy the whole model with `cp -rL`, or for a locked one run `vllm-images lock --upgrade`"
        if not _holds(names, path):
            raise _lacks(place, path, fix)
    code = list(remote_code(names, locate))
    for name, module in code:
        if "--" in module and want.trusts_code is not False:
            raise bad_model(
                f"auto_map in {name} names code in another repository, {module.partition('--')[0]}, "
                "which vLLM would download at each start",
                "build from a folder that has those files, and take the repository's name out of auto_map; "
                "or record --no-trust-remote-code, if vLLM supports the model without them",
            )
        if want.trusts_code and module not in names:
            raise _lacks(f"auto_map in {name}", module, "copy it there from the original model")
    has_own_class = any(name == "tokenizer_config.json" for name, _ in code)
    if want.needs_tokenizer and not has_own_class and not any(map(TOKENIZER.fullmatch, names)):
        raise bad_model(
            "the model has no tokenizer, such as tokenizer.json",
            "put its files into the model's folder and not into .dockerignore, or record --skip-tokenizer-init",
        )
