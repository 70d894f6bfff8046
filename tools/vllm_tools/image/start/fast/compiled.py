"""Lets a server on a CPU use the code that an earlier one compiled."""

import os
from typing import Any


def load_saved_models() -> None:
    """vLLM calls `finalize_loading` on what it has loaded. Only its own GPU backend has that step, or needs it."""
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    if not hasattr(BundledAOTAutogradSerializableCallable, "finalize_loading"):
        BundledAOTAutogradSerializableCallable.finalize_loading = lambda *_: None


def skip_unneeded_headers() -> None:
    """Inductor precompiles its headers in every new container, before it sees that the library exists already."""
    from torch._inductor import codecache

    write, precompile = codecache.write, codecache._precompile_header
    library = ""

    def noting_write(*arguments: Any, **options: Any) -> tuple[str, str]:
        nonlocal library
        key, path = write(*arguments, **options)
        if path.endswith(".main.cpp"):
            library = path.removesuffix("cpp") + "so"
        return key, path

    def precompile_if_needed(*arguments: Any, **options: Any) -> str | None:
        return None if os.path.exists(library) else str(precompile(*arguments, **options))

    codecache.write, codecache._precompile_header = noting_write, precompile_if_needed
