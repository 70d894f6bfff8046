"""Comparing two snapshots. tests/docker/test_team_image.py compares real images."""

import json

import pytest

from support import manual
from vllm_images.diff import FORMS, forms
from vllm_images.diff.compare import compare
from vllm_images.diff.snapshot import Snapshot, configuration, layer_sizes


def snapshot(layers="abc", **sections):
    return Snapshot(
        "image", 0, [(each, 1000) for each in layers], {name: {} for name in forms.TITLES} | sections, []
    )


@pytest.mark.parametrize(
    ("layers", "pulled", "differs"),
    [("abc", 0, False), ("abcd", 1000, True), ("axc", 2000, True), ("ab", 0, True)],
)
def test_a_layer_is_reused_only_on_the_same_layers(layers, pulled, differs):
    found = json.loads(forms.as_json(compare(snapshot(), snapshot(layers))))
    assert (found["pull_bytes"], found["differs"]) == (pulled, differs)


def test_an_images_text_is_neither_markup_nor_a_terminal_command():
    difference = compare(snapshot(), snapshot(labels={"a|b": "[x](y) <b>*c*</b>\n\x1b[2J", "empty": ""}))
    assert "\x1b" not in forms.table(difference)
    text = forms.markdown(difference)
    assert manual.tokens(text, "link_open", "html_inline", "em_open") == []
    assert len(manual.tokens(text, "td_open")) == 6


@pytest.mark.parametrize(("count", "sizes"), [(3, [5, 0, 7]), (4, [0, 0, 5, 7])])
def test_history_is_matched_to_layers(count, sizes):
    steps = [
        ("7", "COPY a b"),
        ("0", "ENV A=b"),
        ("0", "RUN true"),
        ("0", "/bin/sh -c #(nop) CMD"),
        ("5", ""),
    ]
    assert layer_sizes([{"Size": size, "CreatedBy": step} for size, step in steps], count) == sizes


def configured(secret):
    names = ("HF_TOKEN", "PGPASSWORD", "OPENAI_APIKEY", "HF_TOKEN_READ", "DB_PASS", "VLLM_API_KEYS")
    config = {
        "Env": [
            *(f"{name}={secret}{number}" for number, name in enumerate(names)),
            f"COPY={secret}0",
            f"HEADERS=Authorization=Bearer {secret}a",
            f"INDEX=https://bob:{secret}b@h.example",
            "TOKENIZERS_PARALLELISM=false",
        ],
        "Labels": {"api-token": f"{secret}c", "docs": f"https://h.example/?token={secret}d"},
        "Entrypoint": ["vllm", f"--hf-token={secret}e", "--api-key"],
        "Cmd": [f"{secret}f", "--max-num-batched-tokens", "8192"],
        "Healthcheck": {"Test": ["CMD-SHELL", f"curl -H 'Authorization: Bearer {secret}g' localhost"]},
    }
    return snapshot(**configuration(config))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_no_form_shows_a_secret(form):
    text = form(compare(snapshot(), configured("Zq1madeup")))
    assert "Zq1" not in text
    assert all(word in text for word in ("false", "8192", "--hf-token="))


def test_a_changed_secret_is_a_difference():
    changes = compare(configured("Zq1madeup"), configured("Zq2madeup")).changes
    assert [len(changes[section]) for section in ("variables", "labels", "settings")] == [9, 2, 3]
