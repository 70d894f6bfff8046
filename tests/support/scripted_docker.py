"""A `docker` program that answers from a table, for engines that a test machine cannot have."""

import json
import shlex

from vllm_images.engine import Engine


def scripted_docker(folder, answers, env=None, name="docker"):
    """`answers` maps the start of a command line to its output, or to (status, error). Other commands fail."""
    cases = []
    for start, answer in answers.items():
        if isinstance(answer, tuple):
            action = f"printf '%s\\n' {shlex.quote(answer[1])} >&2; exit {answer[0]}"
        else:
            action = (
                f"printf '%s\\n' {shlex.quote(answer if isinstance(answer, str) else json.dumps(answer))}"
            )
        cases.append(f"{shlex.quote(start)}*) {action} ;;")
    program = folder / name
    program.write_text("\n".join(["#!/bin/sh", 'case "$*" in', *cases, "*) exit 125 ;;", "esac", ""]))
    program.chmod(0o755)
    return Engine(str(program), env or {})
