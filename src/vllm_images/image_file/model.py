"""Reads and checks an image file."""

import difflib
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_images import ui
from vllm_images.credentials import redact
from vllm_tools.errors import ToolError
from vllm_tools.spec.devices import RELEASE, Variant, device_named, one_of
from vllm_tools.spec.options import OPTIONS
from vllm_tools.spec.platform import MACHINES

NAME = "vllm-image.toml"
TEXT, SWITCH, LIST, TABLE = "text in quotes", "true or false", "a list of texts in quotes", "a table of texts"
# The flags that may be repeated have a key in the plural. The others describe one run, and not the image.
_NOT_KEYS = ("extra", "patch", "with", "refresh", "offline", "model", "model_include")
FLAGS = {
    option.name.replace("_", "-"): option
    for option in OPTIONS
    if option.flag and option.name not in _NOT_KEYS
}
KEYS = {
    **{key: TEXT if " " in option.flag else SWITCH for key, option in FLAGS.items()},
    "platform": TEXT,
    **dict.fromkeys(
        ("tag", "extras", "packages", "requirements", "overrides", "unprotect", "build-tools"), LIST
    ),
    **dict.fromkeys(("apt", "patches", "certificates", "gpu"), LIST),
    "device": TEXT,
    "labels": TABLE,
    "env": TABLE,
    "model": "a table with `name`, and perhaps `args` and `include`",
}
_MODEL_KEYS = {"name": TEXT, "args": LIST, "include": LIST}
_OTHER_WORDS = {"with": "packages", "dependencies": "packages", "environment": "env", "version": "release"}
_OUR_PATH = "/opt/vllm-images/bin:/opt/venv/bin"


@dataclass(frozen=True)
class ImageFile:
    path: Path
    keys: dict[str, Any] = field(default_factory=dict)

    @property
    def lock(self) -> Path:
        return self.path.with_suffix(".lock")

    @property
    def device(self) -> str:
        return str(self.keys.get("device", "cpu"))

    @property
    def arch(self) -> str:
        return MACHINES[self.keys.get("platform", "linux/amd64").removeprefix("linux/")]

    @property
    def name(self) -> str:
        """For default tags: the folder's name, or the file's if it has one of its own."""
        name = self.path.resolve().parent.name if self.path.name == NAME else self.path.stem
        return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).strip(".-")[:100] or "team"

    def listed(self, key: str) -> list[str]:
        return list(self.keys.get(key, []))

    def table(self, key: str) -> dict[str, str]:
        return dict(self.keys.get(key, {}))

    def beside(self, path: str) -> Path:
        return self.path.parent / Path(path).expanduser()

    def files(self, key: str) -> list[Path]:
        for path in self.listed(key):
            if not self.beside(path).is_file():
                raise self.fault(
                    f"`{key}` names {path}, which is not a file", "Paths are relative to the image file."
                )
        return [self.beside(path) for path in self.listed(key)]

    def release(self, variant: Variant, own_triton: bool) -> str:
        """As in a stock build, triton-cpu lets every variant default to the newest release."""
        return str(self.keys.get("release") or (RELEASE if own_triton else variant.release))

    def fault(self, cause: str, fix: str) -> ToolError:
        return ToolError(f"{self.path}: {cause}.", fix, code="bad-image-file")


def check_labels(labels: dict[str, str]) -> None:
    for name in labels:
        if not name or "=" in name or name.startswith("vllm-images.") or name in {o.label for o in OPTIONS}:
            raise ToolError(
                f"{name!r} cannot be the name of your label.",
                "Choose a name without `=`. The build itself sets vllm-images.* and the image's version.",
                code="bad-option",
            )


def _has_type(value: Any, kind: str) -> bool:
    if kind in (LIST, TABLE):
        return isinstance(value, list if kind == LIST else dict)
    return isinstance(value, bool if kind == SWITCH else str)


def _check_model(file: ImageFile, table: Any) -> None:
    if not isinstance(table, dict) or "name" not in table:
        raise file.fault(
            f"`model` must be {KEYS['model']}", 'Write a line [model], and below it name = "...".'
        )
    for key, value in table.items():
        if key not in _MODEL_KEYS:
            fix = (
                f"Move `{key}` above the first [table]."
                if key in KEYS
                else "Its keys are name, args and include."
            )
            raise file.fault(f"[model] has no key `{key}`", fix)
        items = value if isinstance(value, list) else [value]
        if not _has_type(value, _MODEL_KEYS[key]) or not all(
            isinstance(i, str) and "\0" not in i for i in items
        ):
            raise file.fault(
                f"`{key}` of [model] must be {_MODEL_KEYS[key]}", "Put quotes around numbers too."
            )


def _check_key(file: ImageFile, key: str, value: Any) -> None:
    if key == "model":
        return _check_model(file, value)
    if key not in KEYS:
        (nearest,) = difflib.get_close_matches(key.lower(), [*KEYS, *_OTHER_WORDS], n=1, cutoff=0)
        nearest = _OTHER_WORDS.get(nearest, nearest)
        raise file.fault(
            f"there is no key `{key}`", f"Did you mean `{nearest}`? The keys are: {', '.join(KEYS)}."
        )
    if not _has_type(value, KEYS[key]):
        raise file.fault(f"`{key}` must be {KEYS[key]}", "`vllm-images init` writes a file with examples.")
    items = value.items() if KEYS[key] == TABLE else enumerate(value, 1) if KEYS[key] == LIST else ()
    for name, item in items:
        if not isinstance(item, str) or "\0" in item:
            fix = "Put quotes around it, and around a name that has dots."
            fix = (
                f"Move `{name}` above the first [table]." if name in KEYS and isinstance(item, list) else fix
            )
            raise file.fault(f"entry {name} of `{key}` must be {TEXT}", fix)
        if redact(item) != item and "://" in item:
            raise file.fault(
                f"entry {name} of `{key}` holds credentials", "Move them to ~/.netrc or a Secret."
            )


def _check_variables(file: ImageFile) -> None:
    for name, value in file.table("env").items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise file.fault(f"{name!r} is not a variable's name", "Use letters, digits and underscores.")
        if name == "PATH" and (not value.startswith(_OUR_PATH) or "$" in value):
            raise file.fault(
                "this PATH would hide the image's own programs",
                f"Values are not expanded, so write it in full: {_OUR_PATH}:/usr/local/bin:/usr/bin:YOURS",
            )


def read(path: Path) -> ImageFile:
    file = ImageFile(path)
    try:
        file.keys.update(tomllib.loads(path.read_text("utf-8-sig")))
    except OSError as error:
        raise file.fault(
            error.strerror or "cannot be read", "Check --file. `vllm-images init` writes one."
        ) from None
    except ValueError as error:
        raise file.fault(f"this is not valid TOML: {error}", "Correct it, and save it as UTF-8.") from None
    if isinstance(file.keys.get("tag"), str):
        file.keys["tag"] = [file.keys["tag"]]
    for key, value in file.keys.items():
        _check_key(file, key, value)
    device_named(file.device)
    one_of("platform", file.keys.get("platform", "linux/amd64"), [f"linux/{name}" for name in MACHINES])
    check_labels(file.table("labels"))
    _check_variables(file)
    return file


def find(path: Path | None) -> ImageFile | None:
    """The file that was named, or else the one in this folder."""
    if not path and not Path(NAME).exists():
        return None
    file = read(path / NAME if path and path.is_dir() else path or Path(NAME))
    ui.say(f"Using {file.path}")
    return file
