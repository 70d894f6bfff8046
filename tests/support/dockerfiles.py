"""Reads the Dockerfiles' instructions and stages."""

import re

from vllm_images.build.request import dockerfile


def instructions(device):
    text = re.sub(r"^#.*\n", "", dockerfile(device).read_text(), flags=re.MULTILINE)
    return [" ".join(line.split()) for line in text.replace("\\\n", " ").splitlines() if line.strip()]


def expand(text, values):
    """The forms that the files use: $A, ${A}, ${A/pattern/new}, ${A:+new} and ${A:-new}."""

    def value(match):
        old, operator, word = values.get(match[1] or match[4], ""), match[2], match[3]
        if operator == "/":
            pattern, _, new = word.partition("/")
            return re.sub(re.escape(pattern).replace(r"\*", ".*"), new, old, count=1)
        return {":+": old and word, ":-": old or word, None: old}[operator]

    return re.sub(r"\$\{(\w+)(?:(/|:\+|:-)([^}]*))?\}|\$(\w+)", value, text)


def global_arguments(device, given):
    values = {"TARGETARCH": given["TARGETARCH"]}
    for line in instructions(device):
        if line.startswith("FROM "):
            return values
        for name, _, default in (word.partition("=") for word in line.split()[1:]):
            values[name] = given.get(name, expand(default, values))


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
