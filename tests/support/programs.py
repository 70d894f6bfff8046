"""Asks this project's programs which options they take."""

import functools
import re
import subprocess
import sys

import typer.main

from support.manual import flags
from vllm_images.cli import app
from vllm_images.paths import CONTEXT

SCRIPTS = {
    "strip-pins": "strip_pins.py",
    **{name: f"bin/{name}" for name in ("vllm-add", "vllm-doctor", "vllm-gate")},
    # The script in bin/ runs only in vllm-dev. It passes its arguments to this module.
    "vllm-rebuild": "vllm_tools/common/kernels/__main__.py",
}


def _commands(name, command):
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", subcommand)


COMMANDS = dict(_commands("vllm-images", typer.main.get_command(app)))
PROGRAMS = [*COMMANDS, *SCRIPTS]


@functools.cache
def options(program):
    """Each option except --help, as the set of its spellings."""
    if program in COMMANDS:
        spelled = [" ".join([*each.opts, *each.secondary_opts]) for each in COMMANDS[program].params]
    else:
        command = [sys.executable, CONTEXT / "tools" / SCRIPTS[program], "--help"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        spelled = re.findall(r"^  (-(?!h,).*?)(?:  |$)", usage, re.MULTILINE)
    return [spellings for each in spelled if (spellings := flags(each))]


def flags_of(*programs):
    return set().union(*(spellings for program in programs for spellings in options(program)))
