"""The model that goes into an image: from `--model` or `[model]` to build arguments and the `model` context."""

import atexit
import hashlib
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_images import hub, paths, ui
from vllm_images.credentials import redact
from vllm_images.engine import Engine
from vllm_images.image_file import files
from vllm_images.network import Network
from vllm_tools.common.model import ARGUMENTS_VARIABLE, FOLDER, VARIABLE, lock, references, split_name, whole
from vllm_tools.common.model import hub as hub_client
from vllm_tools.common.model.contents import bad_model
from vllm_tools.common.model.folder import all_files, chosen_files
from vllm_tools.common.model.selection import listing
from vllm_tools.common.model.wanted import Wanted, wanted
from vllm_tools.image.start.arguments import without
from vllm_tools.image.start.image_model import is_meant
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.options import HUB_VARIABLES
from vllm_tools.spec.wheels import sha256

# A build may make its recipe several times.
_contexts: dict[str, Path] = {}


@dataclass(frozen=True)
class Model:
    name: str
    """NAME[@REVISION] on the Hub, or the name that a folder's model is served under."""
    args: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    folder: Path | None = None
    locked: lock.ModelLock | None = None

    @property
    def served_name(self) -> str:
        return split_name(self.name)[0]

    @property
    def wanted(self) -> Wanted:
        return wanted(self.name, self.args, self.include)

    @property
    def lock_inputs(self) -> dict[str, object]:
        return lock.inputs(self.name, self.wanted)

    def fits(self, locked: lock.ModelLock | None) -> bool:
        """Whether the lock was made for this model, and has each file that the arguments name."""
        return bool(
            locked and locked.inputs == self.lock_inputs and not whole.unmet(locked.files, self.wanted)
        )


def _in_image(folder: Path | None, beside: Path, place: str, value: str) -> str:
    """A path of this machine as the image has it: within the model, or as the text of a chat template."""
    path = Path(os.path.abspath(beside / os.path.expanduser(value)))
    if references.SUBFOLDER.fullmatch(place) or not os.path.exists(path):
        return value
    if folder and path.is_relative_to(folder):
        return str(FOLDER / path.relative_to(folder))
    if place != "chat-template":
        return value
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise bad_model(f"{value} cannot be read: {error}.", "Save it as UTF-8 text.") from None


def named(text: str, args: list[str], include: list[str], beside: Path = Path()) -> Model:
    """A folder wins over a Hub name, as in vLLM."""
    wanted(text, args, include)  # No message may show a secret that they hold.
    if text and (folder := beside / Path(text).expanduser()).is_dir():
        # A snapshot in the Hub's cache lies in models--OWNER--NAME/snapshots/COMMIT.
        path = Path(os.path.abspath(folder))
        repository = path.parent.parent.name
        name = (
            repository.split("--", 1)[1].replace("--", "/")
            if repository.startswith("models--")
            else path.name
        )
        args = references.changed(args, partial(_in_image, path, beside))
        return Model(name.replace("@", "-").lstrip("-") or "model", args, include, folder)
    if not hub.is_model_name(split_name(text)[0]) or text.endswith("@"):
        raise bad_model(
            f"{text!r} is neither a folder here nor the name of a model.",
            "Give a Hugging Face name, as OWNER/NAME or OWNER/NAME@REVISION, or the path of a model folder.",
        )
    return Model(text, references.changed(args, partial(_in_image, None, beside)), include)


def _token(name: str, network: Network) -> str | None:
    if redact(endpoint := os.environ.get("HF_ENDPOINT", "")) != endpoint:
        raise ToolError(
            "HF_ENDPOINT holds credentials.",
            "Take them out, and give the mirror's token as HF_TOKEN.",
            code="credentials-in-argument",
        )
    token, problem = hub.access(name, network)
    if problem:
        raise ToolError(problem.cause, problem.fix, code="bad-model")
    return token


def resolved(model: Model, network: Network) -> Model:
    """A Hub model gets its lock, so that a cached download is never taken for a branch that has moved."""
    if model.folder or model.locked:
        return model
    want, secret = model.wanted, _token(model.served_name, network)
    with ui.step(f"Locking {model.name}"):
        return replace(model, locked=hub_client.resolve(model.name, want, secret))


def _folder_context(folder: Path, names: list[str], lasting: bool) -> Path:
    """The engine is sent a whole context, and a link without its target. So it gets a folder of only these files."""
    identity = repr((folder.resolve(), names, lasting or os.getpid()))
    copy = paths.state_dir() / "models" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not lasting:
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
    shutil.rmtree(copy, ignore_errors=True)
    for name in names:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (copy / name).hardlink_to((folder / name).resolve())
        except OSError:
            _copy(folder / name, copy / name)
    return copy


def _copy(source: Path, target: Path) -> None:
    try:
        shutil.copy2(source, target)
    except OSError as error:
        raise ToolError(
            f"{source} could not be copied to {target.parent}: {error.strerror}.",
            "Set VLLM_IMAGES_STATE to a folder on the model's file system, where no copy is needed.",
        ) from None


def context(model: Model, lasting: bool = True) -> Path:
    """Says which files are taken. A context that is not `lasting` is removed when the command ends."""
    if (key := repr(model)) in _contexts:
        return _contexts[key]
    if model.locked:
        names = list(model.locked.files)
        found = model.folder or files.context({lock.NAME: model.locked.text().encode()})
        others = 0
    else:
        assert model.folder
        names = chosen_files(model.folder, model.wanted)
        found = _folder_context(model.folder, names, lasting)
        others = len(all_files(model.folder)) - len(names)
    ui.say(f"Taking {len(names)} files of {model.served_name}: {listing(names)}")
    if others:
        ui.say(
            f"The model does not refer to the folder's other files ({others}). --model-include takes more."
        )
    return _contexts.setdefault(key, found)


def build_arguments(model: Model) -> dict[str, str]:
    arguments = {
        "MODEL": f"{model.locked.name}@{model.locked.commit}" if model.locked else model.name,
        "MODEL_ARGS": shlex.join(model.args),
        "MODEL_INCLUDE": shlex.join(model.include),
    }
    return arguments | ({} if model.folder else {name: os.environ.get(name, "") for name in HUB_VARIABLES})


def fetch(model: Model, network: Network, folder: Path) -> None:
    """Make `folder` hold exactly the model's files and its lock. What is intact is kept."""
    assert model.locked
    hashes = model.locked.files
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        name = path.relative_to(folder).as_posix()
        if not name.startswith(".cache/") and (name not in hashes or sha256(path) != hashes[name]):
            path.unlink()
    missing = [name for name in hashes if not (folder / name).exists()]
    secret = _token(model.locked.name, network) if missing else None
    with ui.step(f"Downloading {len(missing)} of {len(hashes)} files of {model.locked.name}"):
        for name in missing:
            hub_client.download(model.locked, name, folder, secret)
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    (folder / lock.NAME).write_text(model.locked.text())


def of_image(engine: Engine, image: str) -> Model | None:
    """The model that an image holds."""
    return in_details(engine.inspect_image(image) or {"Config": {}})


def in_details(details: dict[str, Any]) -> Model | None:
    """The model of an image that has been inspected already."""
    variables = dict(entry.partition("=")[::2] for entry in details["Config"].get("Env") or [])
    name = variables.get(VARIABLE)
    return Model(name, shlex.split(variables.get(ARGUMENTS_VARIABLE, ""))) if name else None


def if_meant(held: Model | None, model: str, vllm_args: Sequence[str] = ()) -> Model | None:
    """The image's model, if the launcher will take it for `model`. A --config file is in the container."""
    return held if held and is_meant([model, *without(vllm_args, ["config"])], held.name) else None
