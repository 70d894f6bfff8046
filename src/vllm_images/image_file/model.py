"""Reads and checks an image file."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_images import ui
from vllm_tools.spec import secrets
from vllm_tools.spec.devices import device_named, one_of
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import parse_toml, read_bytes, refuse_conflict
from vllm_tools.spec.options import OPTIONS
from vllm_tools.spec.platform import MACHINES

NAME = "vllm-image.toml"
LATEST = "latest"
PLATFORMS = [f"linux/{name}" for name in MACHINES]
_MAX_BYTES = 2**20
# The flags that may be repeated have a key in the plural. The others describe one run, and not the image.
_NOT_KEYS = ("extra", "patch", "with", "refresh", "offline", "model", "model_include", "adapter")
FLAGS = {
    option.name.replace("_", "-"): option
    for option in OPTIONS
    if option.flag and option.name not in _NOT_KEYS
}
_OUR_PATH = "/opt/vllm-images/bin:/opt/venv/bin"


@dataclass(frozen=True)
class ImageFile:
    path: Path
    lock: Path
    keys: dict[str, Any] = field(default_factory=dict)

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

    @property
    def release(self) -> str | None:
        """None if the lock chooses it."""
        return None if self.follows_latest else self.keys.get("release") or None

    @property
    def follows_latest(self) -> bool:
        return self.keys.get("release") == LATEST

    @property
    def source(self) -> Path | None:
        return self.beside(self.keys["source"]) if self.keys.get("source") else None

    def fault(self, cause: str, fix: str) -> ToolError:
        return ToolError(f"{self.path}: {secrets.hide(cause)}.", fix, code="bad-image-file")

    @staticmethod
    def place(key: str, *inner: str | int) -> str:
        """In words, where a value is. A list counts from 0 here, and from 1 for the user."""
        if (key, *inner[:1]) == ("model", "adapters") and inner[1:]:
            return f"`{secrets.hide(str(inner[1])[:200])}` of [model.adapters]"
        if key == "model" and inner:
            return f"`{inner[0]}` of [model]"
        if not inner:
            return f"`{key}`"
        return (
            f"entry {inner[0] + 1 if isinstance(inner[0], int) else secrets.hide(inner[0][:200])} of `{key}`"
        )


def check_labels(labels: dict[str, str]) -> None:
    for name in labels:
        if not name or "=" in name or name.startswith("vllm-images.") or name in {o.label for o in OPTIONS}:
            raise ToolError(
                f"{name!r} cannot be the name of your label.",
                "Choose a name without `=`. The build itself sets vllm-images.* and the image's version.",
                code="bad-option",
            )


def _refuse_stray_adapters(file: ImageFile, text: str, data: dict[str, Any], keys: Collection[str]) -> None:
    has_table = re.search(r"^[ \t]*\[model\.adapters\]", text, re.MULTILINE)
    model = data.get("model")
    for name in model.get("adapters", ()) if has_table and isinstance(model, dict) else ():
        if name in keys:
            raise file.fault(
                f"`{name}` is a key of the image file, and stands below [model.adapters]",
                f'Move it up to where it belongs. For an adapter, write adapters = {{ {name} = "..." }} in [model].',
            )


def _refuse_strays(file: ImageFile, text: str, data: dict[str, Any], keys: Collection[str]) -> None:
    """In TOML, a key that is added at the end of the file belongs to the last table."""
    for table in ("env", "labels", "model"):
        is_inline = re.search(rf"^[ \t]*{table}[ \t]*[=.]", text, re.MULTILINE)
        for name in data[table] if isinstance(data.get(table), dict) else ():
            if name.replace("_", "-") in keys and (not is_inline or name in ("env", "labels", "model")):
                fix = f"Move `{name}` above the first [table]."
                if table != "model":
                    fix += f' If it is meant for `{table}`, write that table there as {table} = {{ {name} = "..." }}.'
                raise file.fault(f"`{name}` is a key of the image file, and stands below [{table}]", fix)


def _secret_places(file: ImageFile) -> Iterator[str]:
    for option in secrets.secret_options(file.keys.get("model", {}).get("args", [])):
        yield f"{option or 'a word'} in `args` of [model]"
    for at, text in _texts(file.keys):
        if secrets.is_secret(at[1] if at[0] in ("env", "labels") and len(at) == 2 else "", text):
            yield file.place(*at)


def _texts(value: Any, *at: Any) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Each text in a value, with the names and positions that lead to it."""
    if isinstance(value, str):
        yield at, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield (*at, name, "name"), name
            yield from _texts(item, *at, name)
    elif isinstance(value, list):
        for number, item in enumerate(value):
            yield from _texts(item, *at, number)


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
    from vllm_images.image_file import schema  # pydantic is slow to import, and most commands read no file.

    file = ImageFile(path, path.with_suffix(".lock"))
    try:
        text = read_bytes(path, "bad-image-file", _MAX_BYTES).decode("utf-8-sig")
        refuse_conflict(text, path, "bad-image-file", "Resolve it, and run `vllm-images lock`.")
        data = parse_toml(text)
    except OSError as error:
        raise file.fault(
            error.strerror or "cannot be read", "Check --file. `vllm-images init` writes one."
        ) from None
    except ValueError as error:
        raise file.fault(f"this is not valid TOML: {error}", "Correct it, and save it as UTF-8.") from None
    _refuse_strays(file, text, data, schema.KEYS)
    _refuse_stray_adapters(file, text, data, (*schema.KEYS, *schema.Model.model_fields))
    file.keys.update(schema.validated(file, data))
    if place := next(_secret_places(file), None):
        fix = "Give a secret to the container when it starts. A login for a download goes in ~/.netrc."
        raise secrets.refusal(f"{path}: {place}", fix)
    device_named(file.device)
    one_of("platform", file.keys.get("platform", "linux/amd64"), PLATFORMS)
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
