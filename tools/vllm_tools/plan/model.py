"""The model's part of the plan."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_tools.common.model import lora
from vllm_tools.common.model.wanted import split_words, wanted
from vllm_tools.spec.errors import ToolError


def model_input(arguments: Mapping[str, str], context: Path) -> dict[str, Any]:
    """Only what decides the files, so that other arguments change no layer of the model."""
    words = {name: split_words(arguments[name], name) for name in ("MODEL_ARGS", "MODEL_INCLUDE")}
    if not arguments["MODEL"] and (any(words.values()) or any(context.glob("*"))):
        raise ToolError(
            "the build has a `model` context, MODEL_ARGS or MODEL_INCLUDE, and no MODEL",
            "add --build-arg MODEL=NAME, with the name that the model is to be served under",
            code="conflicting-options",
        )
    model = arguments["MODEL"]
    return {"model": model, "wanted": wanted(model, words["MODEL_ARGS"], words["MODEL_INCLUDE"])}


def adapters_input(arguments: Mapping[str, str], context: Path) -> dict[str, str]:
    sources = lora.sources(split_words(arguments["ADAPTERS"], "ADAPTERS"))
    if not sources and (arguments["ADAPTERS"] or any(context.glob("*"))):
        raise ToolError(
            "the build has an `adapters` context, or ADAPTERS, and that names no adapter",
            "add --build-arg ADAPTERS=NAME, with the name of each adapter's folder in the context",
            code="conflicting-options",
        )
    if sources and not arguments["MODEL"]:
        raise ToolError(
            "the build has ADAPTERS, and no MODEL",
            "add --build-arg MODEL=NAME, with the model that they were trained on",
            code="conflicting-options",
        )
    lora.check_names(sources, arguments["MODEL"], split_words(arguments["MODEL_ARGS"], "MODEL_ARGS"))
    return sources
