"""The manual names only pages, options and build arguments that exist."""

import re

import pytest
import typer.main

from vllm_images.build.request import DEVICES, dockerfile
from vllm_images.cli import app
from vllm_images.paths import CONTEXT

PAGES = [CONTEXT / "README.md", *sorted(CONTEXT.glob("docs/*.md"))]
OPTIONS = {
    name: {option for parameter in command.params for option in parameter.opts}
    for name, command in typer.main.get_command(app).commands.items()
}
DOCKERFILES = "".join(dockerfile(device).read_text() for device in DEVICES)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_commands_use_options_that_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for command, rest in re.findall(rf"vllm-images ({'|'.join(OPTIONS)})\b([^`\n#|]*)", text):
        own = re.split(r"\[?-- ", rest)[0]
        assert set(re.findall(r"--[a-z][\w-]*", own)) <= OPTIONS[command], rest


def test_the_build_page_has_every_option_argument_and_context():
    text = "".join((CONTEXT / "docs" / name).read_text() for name in ("building.md", "network.md"))
    declared = " ".join(re.findall(r"^ARG (.*)", DOCKERFILES, re.MULTILINE))
    arguments = {word.partition("=")[0] for word in declared.split()} - {"DEVICE", "TARGETARCH"}
    assert [name for name in OPTIONS["build"] | arguments if name not in text] == []
    contexts = set(re.findall(r"context `([\w-]+)`", text))
    assert contexts
    assert contexts <= set(re.findall(r"^FROM scratch AS (\S+)", DOCKERFILES, re.MULTILINE))
