"""An example of a vLLM plugin. A real one would register a model or a parser here."""

import os

import humanize


def register() -> None:
    """vLLM calls this once in each of its processes."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(f"The acme plugin is loaded, on a machine with {humanize.naturalsize(memory)}.", flush=True)
