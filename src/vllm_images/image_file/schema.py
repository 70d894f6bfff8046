"""The keys of an image file and their types. Run as a program, it prints the JSON Schema that editors use."""

import difflib
import json
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    create_model,
)

from vllm_images.image_file.model import FLAGS, NAME, PLATFORMS, ImageFile
from vllm_tools.spec.devices import DEVICES
from vllm_tools.spec.errors import ToolError

_MAX_LENGTH = 2**15
_STRICT = ConfigDict(extra="forbid", strict=True)
_Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$", max_length=_MAX_LENGTH)]
_Texts = list[_Text]
_Tags = Annotated[
    _Texts,
    BeforeValidator(
        lambda tag: [tag] if isinstance(tag, str) else tag, json_schema_input_type=_Text | _Texts
    ),
]
_Table = dict[Annotated[str, StringConstraints(max_length=_MAX_LENGTH)], _Text]


class Model(BaseModel):
    model_config = _STRICT
    name: _Text = Field(description="A Hub model, as NAME or NAME@REVISION, or a folder.")
    args: _Texts = Field([], description="Arguments for `vllm serve`, one word each.")
    include: _Texts = Field([], description="Patterns for more of the model's files to take.")
    warm: bool = Field(False, description="Whether `vllm-images publish` warms the image before it tests it.")
    adapters: _Table = Field(
        {}, description="LoRA adapters, from the Hub or folders, by the names to serve them as."
    )


def _one_of(values: Any) -> Any:
    """Editors offer the values. They are checked where the flag's are."""
    return Annotated[_Text, Field(json_schema_extra={"enum": list(values)})]


KEYS: dict[str, tuple[Any, str]] = {
    **{key: (_Text if " " in option.flag else bool, option.help) for key, option in FLAGS.items()},
    "device": (_one_of(DEVICES), "The device that the image is for."),
    "release": (_Text, "A vLLM release, or latest. Without it, the release in the lock stays."),
    "platform": (_one_of(PLATFORMS), "The platform that the lock is for."),
    "base": (_Text, "A Debian 13 image to build on. The lock fixes its digest."),
    "tag": (_Tags, "One name or a list, for vllm-openai."),
    "extras": (_Texts, "The names of extras, such as audio."),
    "packages": (_Texts, "Requirements, and the paths or URLs of wheels, sdists and project folders."),
    "requirements": (_Texts, "Requirements files."),
    "overrides": (_Texts, "Versions that win over every range."),
    "unprotect": (_Texts, "The protected packages that may change: names, patterns or all."),
    "build-tools": (_Texts, "Requirements that a source package needs for its build, and does not declare."),
    "apt": (_Texts, FLAGS["apt"].help),
    "gpu": (_Texts, FLAGS["gpu"].help),
    "patches": (_Texts, "Patches to vLLM, in order."),
    "certificates": (_Texts, "PEM files that the image trusts at run time."),
    "labels": (_Table, "The image's labels."),
    "env": (_Table, "The image's variables. Nothing in a value is expanded."),
    "model": (Model, "The model in the image."),
}
# Every key is optional. With a factory, the JSON Schema shows no default.
_FIELDS: dict[str, Any] = {
    key: (kind, Field(default_factory=lambda: None, description=text)) for key, (kind, text) in KEYS.items()
}
_File: type[BaseModel] = create_model(NAME, __config__=_STRICT, **_FIELDS)

_OTHER_WORDS = {"with": "packages", "dependencies": "packages", "environment": "env", "version": "release"}
_EXPECTED = {
    "string_type": "text in quotes",
    "string_pattern_mismatch": "text without a NUL character",
    "string_too_long": f"at most {_MAX_LENGTH} characters long",
    "bool_type": "true or false",
    "list_type": "a list of texts in quotes",
    "dict_type": "a table of texts",
}


def _explained(file: ImageFile, kind: str, key: str, *inner: str | int) -> ToolError:
    if kind in ("missing", "model_type"):
        cause = "`model` must be a table with `name`, and perhaps `args` and `include`"
        return file.fault(cause, 'Write a line [model], and below it name = "...".')
    if kind == "extra_forbidden" and inner:
        return file.fault(
            f"[model] has no key `{inner[0]}`", f"Its keys are: {', '.join(Model.model_fields)}."
        )
    if kind == "extra_forbidden":
        (nearest,) = difflib.get_close_matches(key.lower(), [*KEYS, *_OTHER_WORDS], n=1, cutoff=0)
        fix = f"Did you mean `{_OTHER_WORDS.get(nearest, nearest)}`? The keys are: {', '.join(KEYS)}."
        return file.fault(f"there is no key `{key}`", fix)
    if not inner:
        return file.fault(
            f"`{key}` must be {_EXPECTED[kind]}", "`vllm-images init` writes a file with examples."
        )
    fix = "Put quotes around numbers too, and around a name that has dots."
    return file.fault(f"{file.place(key, *inner)} must be {_EXPECTED[kind]}", fix)


def validated(file: ImageFile, data: dict[str, Any]) -> dict[str, Any]:
    """The keys that are given. No error shows a value, which may be a secret."""
    try:
        return _File.model_validate(data).model_dump(exclude_unset=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise _explained(file, first["type"], str(first["loc"][0]), *first["loc"][1:]) from None


def json_schema() -> str:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **_File.model_json_schema()}
    return json.dumps(schema, indent=2)


if __name__ == "__main__":
    print(json_schema())
