"""The manual's links lead somewhere, and its flags are the ones that the programs take."""

import re

import pytest

from support import manual
from support.programs import PROGRAMS, flags_of, options
from vllm_tools.spec.network_failures import NETWORK

ONLY_FOR_OUR_DOCKERFILES = {"--facts", "--pins", "--no-gate", "--build", "--prefix", "--library-path"}


def broken_links(page, text):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = manual.PAGES[page].parent / path if path else manual.PAGES[page]
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = {
        token.attrGet("href") or token.attrGet("src") for token in manual.tokens(text, "link_open", "image")
    }
    return {link for link in links if "://" not in link and not leads_somewhere(link)}


def code(text):
    return "\n".join(
        line for token in manual.tokens(text, "code_inline", "fence") for line in manual.lines(token.content)
    )


def unknown_flags(page, text):
    """Those that follow the name of one of our programs, or start a row of a table of options."""
    names = "|".join(sorted(PROGRAMS, key=len, reverse=True))
    lines = code(text).replace("strip_pins.py", "strip-pins")
    wrong = set()
    for program, rest in re.findall(rf"(?<![\w-])(?<!--entrypoint )({names})(?= )(.*)", lines):
        wrong |= manual.flags(re.split(r" -- |&& |; |\| \w", rest)[0]) - flags_of(program)
    for table in re.findall(r"^\| Option \|.*\n((?:\|.*\n)+)", text, re.MULTILINE):
        wrong |= manual.flags(" ".join(row.split("|")[1] for row in table.splitlines())) - flags_of(*PROGRAMS)
    return wrong - {"--help"}


@pytest.mark.parametrize("check", [broken_links, unknown_flags])
def test_the_manual_passes(check):
    assert {page: wrong for page in manual.PAGES if (wrong := check(page, manual.read(page)))} == {}


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_option_is_on_a_page_that_names_its_program(program):
    pages = [code(manual.read(page)) for page in manual.PAGES if page != "CHANGELOG.md"]
    named = manual.flags("\n".join(page for page in pages if program in page)) | ONLY_FOR_OUR_DOCKERFILES
    assert [spellings for spellings in options(program) if not spellings & named] == []


def test_the_manual_lists_the_codes_of_the_network_advice_and_the_build_log():
    assert {*NETWORK, "out-of-memory", "wrong-architecture"} <= set(code(manual.read("errors.md")).split())
