"""What the command says while it works. All of it goes to stderr, so stdout stays usable in scripts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.text import Text

from vllm_images.credentials import redact

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(redact(message))


def warn(message: str) -> None:
    console.print(f"warning: {redact(message)}", style="yellow")


# For the host's settings, which one command reads several times.
warn_once = cache(warn)


def printable(text: str) -> str:
    """An image's text must not steer the terminal."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


@contextmanager
def step(title: str) -> Iterator[None]:
    """Show a spinner on a terminal, or a plain line in a log, and then how long the step took."""
    started = time.monotonic()
    if console.is_terminal:
        with console.status(Text(title)):
            yield
    else:
        say(f"{title} ...")
        yield
    say(f"{title}: done in {time.monotonic() - started:.0f} s")
