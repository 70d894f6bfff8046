"""The command's flags for the options that vllm_tools.spec.options declares, and the defaults that --help shows."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from vllm_tools.spec.options import OPTIONS

START_SECONDS = 1800

Command = TypeVar("Command", bound=Callable[..., None])


def declared(name: str, **settings: Any) -> Any:
    """The flag of that Python name, with its declared placeholder and help."""
    option = next(option for option in OPTIONS if option.name == name)
    flag, _, placeholder = option.flag.partition(" ")
    return typer.Option(flag, metavar=placeholder or None, help=option.help, **settings)


def with_plain_options(command: Command) -> Command:
    """Give a command each plain option that it does not name itself. They arrive in its ** parameter."""
    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())[:-1]
    for option in OPTIONS:
        if option.plain and option.flag and option.name not in signature.parameters:
            switch = " " not in option.flag
            kind: Any = bool if switch else Path | None if option.context else str | None
            annotation: Any = Annotated[kind, declared(option.name)]
            default = False if switch else None
            parameters.append(
                inspect.Parameter(
                    option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
                )
            )
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    return command
