"""Reads the manual, so that tests can follow its recipes as they are written."""

import re

import pytest
from markdown_it import MarkdownIt

from vllm_images.paths import CONTEXT

DOCS = CONTEXT / "docs"
PAGES = {path.name: path for path in sorted(CONTEXT.glob("*.md"))}
PAGES |= {path.relative_to(DOCS).as_posix(): path for path in sorted(DOCS.rglob("*.md"))}


def read(page):
    return PAGES[page].read_text()


def tokens(text, *types):
    blocks = MarkdownIt().enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or [])) if token.type in types]


def blocks(text, language):
    return [token.content for token in tokens(text, "fence") if token.info == language]


def lines(block):
    """The block's lines, with continuations joined and comments removed."""
    joined = re.sub(r" *\\\n *| *\n +(?=\[)", " ", block)
    return [line for raw in joined.splitlines() if (line := re.sub(r"(^| )#.*", "", raw).strip())]


def commands(text):
    """The commands in `sh` and `console` blocks. Each `dockerfile` block counts as one command."""
    return [
        *(line for block in blocks(text, "sh") for line in lines(block)),
        *(line[2:] for block in blocks(text, "console") for line in lines(block) if line.startswith("$ ")),
        *("\n".join(lines(block)) for block in blocks(text, "dockerfile")),
    ]


def bare(command):
    """The command without leading variables and `.venv/bin/`."""
    return re.sub(r"^(\w+=\S* )*(\.venv/bin/)?", "", command)


def recipes(pattern):
    """The manual's commands that start with the pattern. There must be at least one."""
    everything = dict.fromkeys(command for page in PAGES for command in commands(read(page)))
    found = [command for command in everything if re.match(pattern, bare(command), re.DOTALL)]
    assert found, f"no command in the manual matches {pattern}"
    return found


def documented(pattern):
    """Runs the test once for each matching command, which it receives as `command`."""
    return pytest.mark.parametrize("command", recipes(pattern))


def flags(text):
    return set(re.findall(r"(?<![\w-])(--[a-z][\w-]*|-[a-z]\b)", text))
