"""The model that goes into an image: from `--model` or `[model]` to build arguments and the `model` context."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_images import hub, paths, ui
from vllm_images.credentials import redact
from vllm_images.engine import Engine
from vllm_images.image_file import files
from vllm_images.network import Network
from vllm_tools.build.index import sha256
from vllm_tools.errors import ToolError
from vllm_tools.launcher.arguments import without
from vllm_tools.launcher.image_model import is_meant
from vllm_tools.model import ARGUMENTS_VARIABLE, VARIABLE, lock, split_name
from vllm_tools.model import hub as hub_client
from vllm_tools.model.folder import chosen_files
from vllm_tools.model.selection import Wanted, bad_model, wanted
from vllm_tools.spec.options import HUB_VARIABLES

# The answer for each endpoint, model and token. Locking and building both need it, and should ask and warn once.
_rejected: dict[tuple[str | None, str, str | None], bool] = {}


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
        return wanted(self.args, self.include)

    @property
    def lock_inputs(self) -> dict[str, object]:
        return lock.inputs(self.name, self.wanted)


def named(text: str, args: list[str], include: list[str], beside: Path = Path()) -> Model:
    """A folder wins over a Hub name, as in vLLM."""
    if text and (folder := beside / Path(text).expanduser()).is_dir():
        # A snapshot in the Hub's cache lies in models--OWNER--NAME/snapshots/COMMIT.
        path = Path(os.path.abspath(folder))
        repository = path.parent.parent.name
        name = (
            repository.split("--", 1)[1].replace("--", "/")
            if repository.startswith("models--")
            else path.name
        )
        return Model(name.replace("@", "-"), args, include, folder)
    if not hub.is_model_name(split_name(text)[0]) or text.endswith("@"):
        raise bad_model(
            f"{text!r} is neither a folder here nor the name of a model.",
            "Give a Hugging Face name, as OWNER/NAME or OWNER/NAME@REVISION, or the path of a model folder.",
        )
    return Model(text, args, include)


def token(model: str, network: Network) -> str | None:
    """The user's token, unless the Hub rejects it: an expired one would be refused for a public model too."""
    name, secret = split_name(model)[0], hub.container_variables(network, os.environ).get("HF_TOKEN")
    if (key := (os.environ.get("HF_ENDPOINT"), name, secret)) not in _rejected:
        _rejected[key] = hub.token_is_rejected(name, network, os.environ)
        if _rejected[key]:
            ui.warn(f"the Hub rejects your token, so {name} is requested without it. {hub.RENEW_TOKEN}")
    return None if _rejected[key] else secret


def _prepare_client(name: str, network: Network) -> str | None:
    if redact(endpoint := os.environ.get("HF_ENDPOINT", "")) != endpoint:
        raise ToolError(
            "HF_ENDPOINT holds credentials.",
            "Take them out, and give the mirror's token as HF_TOKEN.",
            code="credentials-in-argument",
        )
    if problem := hub.why_unavailable(name, network, os.environ):
        raise ToolError(problem.cause, problem.fix, code="bad-model")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if network.ca_file:
        os.environ.setdefault("SSL_CERT_FILE", str(network.ca_file))
    return token(name, network)


def resolved(model: Model, network: Network) -> Model:
    """A Hub model gets its lock, so that a cached download is never taken for a branch that has moved."""
    if model.folder or model.locked:
        return model
    want, secret = model.wanted, _prepare_client(model.served_name, network)
    with ui.step(f"Locking {model.name}"):
        return replace(model, locked=hub_client.resolve(model.name, want, secret))


def _folder_context(folder: Path, want: Wanted) -> Path:
    """A context holds a link, and not its target. So a folder with links is replaced by one with the files."""
    names = chosen_files(folder, want)
    if not any((folder / name).is_symlink() for name in names):
        return folder
    copy = paths.state_dir() / "models" / hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]
    shutil.rmtree(copy, ignore_errors=True)
    for name in names:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (copy / name).hardlink_to((folder / name).resolve())
        except OSError:
            shutil.copy2(folder / name, copy / name)
    return copy


def context(model: Model) -> Path | None:
    if model.folder:
        return model.folder if model.locked else _folder_context(model.folder, model.wanted)
    return files.context({lock.NAME: model.locked.text().encode()}) if model.locked else None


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
    secret = _prepare_client(model.locked.name, network) if missing else None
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
