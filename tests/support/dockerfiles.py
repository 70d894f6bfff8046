"""Reads the Dockerfiles' instructions and stages."""

import re

from vllm_images.build.request import dockerfile


def instructions(device):
    text = re.sub(r"^#.*\n", "", dockerfile(device).read_text(), flags=re.MULTILINE)
    return [" ".join(line.split()) for line in text.replace("\\\n", " ").splitlines() if line.strip()]


def stages(device):
    """Each stage's name, to its FROM line and the instructions after it."""
    found = {}
    for line in instructions(device):
        if line.startswith("FROM "):
            found[line.split()[-1]] = body = []
        if found:
            body.append(line)
    return found


def assigned(instruction, lines):
    """The names that these lines declare with ARG or LABEL, each with its value or an empty one."""
    words = (word for line in lines if line.startswith(f"{instruction} ") for word in line.split()[1:])
    return dict(word.partition("=")[::2] for word in words)
