"""The model that goes into an image, with its adapters: from flags or `[model]` to build arguments and contexts."""

import atexit
import hashlib
import os
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_images import hub, paths, ui
from vllm_images.credentials import redact
from vllm_images.engine import Engine, variables_of
from vllm_images.image_file import files
from vllm_images.network import Network
from vllm_tools.common.model import (
    ARGUMENTS_VARIABLE,
    FOLDER,
    VARIABLE,
    lock,
    lora,
    references,
    split_name,
    whole,
)
from vllm_tools.common.model import hub as hub_client
from vllm_tools.common.model.contents import bad_model
from vllm_tools.common.model.folder import all_files, chosen_files
from vllm_tools.common.model.selection import listing
from vllm_tools.common.model.wanted import ADAPTER, Wanted, wanted
from vllm_tools.image.start.arguments import without
from vllm_tools.image.start.image_model import is_meant
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.options import HUB_VARIABLES
from vllm_tools.spec.wheels import sha256

# A build may make its recipe several times.
_contexts: dict[str, dict[str, Path]] = {}


@dataclass(frozen=True)
class Model:
    name: str
    """NAME[@REVISION] on the Hub, or the name that a folder's model is served under."""
    args: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    folder: Path | None = None
    locked: lock.ModelLock | None = None
    adapters: Mapping[str, "Model"] = field(default_factory=dict)
    """By the names that they are served under. An adapter is named, locked and fetched as a model is."""
    is_adapter: bool = False

    @property
    def downloads(self) -> list["Model"]:
        """The model and its adapters, apart from those whose files are at hand."""
        return [each for each in (self, *self.adapters.values()) if not each.folder]

    @property
    def pinned_name(self) -> str:
        return f"{self.locked.name}@{self.locked.commit}" if self.locked else self.name

    @property
    def served_name(self) -> str:
        return split_name(self.name)[0]

    @property
    def wanted(self) -> Wanted:
        return ADAPTER if self.is_adapter else wanted(self.name, self.args, self.include)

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
            "Give a Hugging Face name, as OWNER/NAME or OWNER/NAME@REVISION, or the path of a folder.",
        )
    return Model(text, references.changed(args, partial(_in_image, None, beside)), include)


def with_adapters(model: Model, sources: Mapping[str, str], beside: Path = Path()) -> Model:
    """Each takes the place of the model's adapter of that name."""
    lora.check_names(sources, model.name, model.args)
    adapters = dict(model.adapters)
    for name, source in sources.items():
        if not source:
            raise ToolError(
                f"The adapter {name} has no source.",
                f"Write {name}=FOLDER or {name}=OWNER/REPOSITORY.",
                code="bad-option",
            )
        with lora.naming(name):
            adapters[name] = replace(named(source, [], [], beside), is_adapter=True)
    return replace(model, adapters=dict(sorted(adapters.items())))


def each_adapter(model: Model, change: Callable[[str, Model], Model]) -> Model:
    """The model, with what `change` makes of each adapter. An error names the adapter."""
    adapters = {}
    for name, adapter in model.adapters.items():
        with lora.naming(name):
            adapters[name] = change(name, adapter)
    return replace(model, adapters=adapters)


def _token(model: Model, network: Network) -> str | None:
    if redact(endpoint := os.environ.get("HF_ENDPOINT", "")) != endpoint:
        raise ToolError(
            "HF_ENDPOINT holds credentials.",
            "Take them out, and give the mirror's token as HF_TOKEN.",
            code="credentials-in-argument",
        )
    token, problem = hub.access(
        model.served_name, network, lora.SETTINGS if model.is_adapter else "config.json"
    )
    if problem:
        raise ToolError(problem.cause, problem.fix, code="bad-model")
    return token


def resolved(model: Model, network: Network) -> Model:
    """A Hub model gets its lock, so that a cached download is never taken for a branch that has moved."""
    model = each_adapter(model, lambda _, adapter: resolved(adapter, network))
    if model.folder or model.locked:
        return model
    want, secret = model.wanted, _token(model, network)
    with ui.step(f"Locking {model.name}"):
        return replace(model, locked=hub_client.resolve(model.name, want, secret))


def _linked(members: Mapping[str, Path], lasting: bool) -> Path:
    """The engine is sent a whole context, and a link without its target. So it gets a folder of only these files."""
    identity = repr(({name: path.absolute() for name, path in members.items()}, lasting or os.getpid()))
    copy = paths.state_dir() / "models" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not lasting:
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
    shutil.rmtree(copy, ignore_errors=True)
    for name, path in members.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (copy / name).hardlink_to(path.resolve())
        except OSError:
            _copy(path, copy / name)
    return copy


def _copy(source: Path, target: Path) -> None:
    try:
        shutil.copy2(source, target)
    except OSError as error:
        raise ToolError(
            f"{source} could not be copied to {target.parent}: {error.strerror}.",
            "Set VLLM_IMAGES_STATE to a folder on the model's file system, where no copy is needed.",
        ) from None


def _taken(model: Model, title: str) -> tuple[Path, list[str]]:
    """A folder, and those of its files that the build is to get. Says which files go into the image."""
    if model.locked:
        names = list(model.locked.files)
    else:
        assert model.folder
        names = chosen_files(model.folder, model.wanted)
    ui.say(f"Taking {len(names)} files of {title}: {listing(names)}")
    if not model.folder:
        assert model.locked
        return files.context({lock.NAME: model.locked.text().encode()}), [lock.NAME]
    if model.locked:  # The build names a file that the offline folder has lost.
        return model.folder, [name for name in (*names, lock.NAME) if (model.folder / name).is_file()]
    if model.is_adapter and lora.WEIGHTS[0] in names:
        lora.read(model.folder)  # The build would refuse the same, some minutes later.
    elif not model.is_adapter and (others := len(all_files(model.folder)) - len(names)):
        ui.say(
            f"The model does not refer to the folder's other files ({others}). --model-include takes more."
        )
    return model.folder, names


def contexts(model: Model, lasting: bool = True) -> dict[str, Path]:
    """`model`, and perhaps `adapters`. A context that is not `lasting` is removed when the command ends."""
    if (key := repr(model)) in _contexts:
        return _contexts[key]
    folder, names = _taken(model, model.served_name)
    found = {"model": folder if model.locked else _linked({name: folder / name for name in names}, lasting)}
    members: dict[str, Path] = {}
    for name, adapter in model.adapters.items():
        with lora.naming(name):
            folder, names = _taken(adapter, f"the adapter {name}")
        members |= {f"{name}/{file}": folder / file for file in names}
    return _contexts.setdefault(key, found | ({"adapters": _linked(members, lasting)} if members else {}))


def build_arguments(model: Model) -> dict[str, str]:
    arguments = {
        "MODEL": model.pinned_name,
        "MODEL_ARGS": shlex.join(model.args),
        "MODEL_INCLUDE": shlex.join(model.include),
        "ADAPTERS": " ".join(
            f"{name}={each.pinned_name}" if each.locked else name for name, each in model.adapters.items()
        ),
    }
    return arguments | ({name: os.environ.get(name, "") for name in HUB_VARIABLES} if model.downloads else {})


def fetch(model: Model, network: Network, folder: Path) -> None:
    """Make `folder` hold exactly the model's files and its lock. What is intact is kept."""
    assert model.locked
    hashes = model.locked.files
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        name = path.relative_to(folder).as_posix()
        if not name.startswith(".cache/") and (name not in hashes or sha256(path) != hashes[name]):
            path.unlink()
    missing = [name for name in hashes if not (folder / name).exists()]
    secret = _token(model, network) if missing else None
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
    variables = variables_of(details["Config"])
    name = variables.get(VARIABLE)
    return Model(name, shlex.split(variables.get(ARGUMENTS_VARIABLE, ""))) if name else None


def if_meant(held: Model | None, model: str, vllm_args: Sequence[str] = ()) -> Model | None:
    """The image's model, if the launcher will take it for `model`. A --config file is in the container."""
    return held if held and is_meant([model, *without(vllm_args, ["config"])], held.name) else None
