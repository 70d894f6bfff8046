"""Call a compiler, so that its complaint becomes the probe's message."""

import subprocess
from pathlib import Path


class CompileError(Exception):
    __module__ = "builtins"  # Keeps the module's path out of the message.


def compile_with(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompileError(done.stderr.strip() or f"{command[0]} ended with status {done.returncode}")
    return done.stdout
