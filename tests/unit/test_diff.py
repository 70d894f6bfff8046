"""Comparing two inventories. tests/docker/test_team_image.py compares real images."""

import json

import pytest

from support import manual
from vllm_images.diff import FORMS, forms
from vllm_images.diff.compare import compare
from vllm_images.report.inventory import assemble, layers_of


def snapshot(layers="abc", steps=None, locks=None, packages=(), **config):
    """`steps` has the command and the size of each layer, from the base up."""
    steps = steps or dict.fromkeys(layers, 1000)
    history = [{"CreatedBy": step, "Size": size} for step, size in reversed(steps.items())]
    details = {"Architecture": "amd64", "RootFS": {"Layers": list(layers)}, "Config": config}
    found = {"packages": packages, "locks": locks or {}, "loose": {}, "record": ""}
    return assemble("image", details, history, found | {"distro": "", "distro_version": ""})


@pytest.mark.parametrize(
    ("layers", "pulled", "differs"),
    [("abc", 0, False), ("abcd", 1000, True), ("axc", 2000, True), ("ab", 0, True)],
)
def test_a_layer_is_reused_only_on_the_same_layers(layers, pulled, differs):
    found = json.loads(forms.as_json(compare(snapshot(), snapshot(layers))))
    assert (found["pull_bytes"], found["differs"]) == (pulled, differs)


def test_an_images_text_is_neither_markup_nor_a_terminal_command():
    difference = compare(snapshot(), snapshot(Labels={"a|b": "[x](y) <b>*c*</b>\n\x1b[2J", "empty": ""}))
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
    history = [{"Size": size, "CreatedBy": step, "Comment": ""} for size, step in steps]
    assert [layer.size for layer in layers_of(history, ["digest"] * count)] == sizes


def release(layers, openssl, **locks):
    shell = "RUN |1 A=b /bin/sh -c"
    steps = {
        f"{shell} /step/apt.sh install /step/runtime.txt # buildkit": 300_000_000,
        f"{shell} /step/install nvidia-dnn # buildkit": 1_500_000_000,
        f"{shell} /step/install torch # buildkit": 900_000_000,
        f"{shell} /step/install dependencies # buildkit": 800_000_000,
        "COPY /out/1/ / # buildkit": 200_000_000,
        "COPY /out/binaries/ / # buildkit": 1_000,
    }
    debian = [{"kind": "debian", "name": "openssl", "version": openssl, "size": 0, "licences": []}]
    return snapshot(layers, steps, {name.replace("_", "-"): text for name, text in locks.items()}, debian)


def test_each_large_layer_is_put_down_to_its_changed_packages():
    same = {"torch": "torch==2", "dependencies": f"same==1\nrebuilt==1 --hash=sha256:{'1' * 64}\nmoved==1"}
    old = release("abcdef", "3.0", nvidia_dnn="cudnn==9\nnccl==2.28", vllm="vllm==1", **same)
    same["dependencies"] = f"same==1\nrebuilt==1 --hash=sha256:{'2' * 64}"
    new = release("uvwxyz", "3.1", nvidia_dnn="cudnn==9\nnccl==2.31\nmoved==1", vllm="vllm==2", **same)
    assert forms.table(compare(old, new)).splitlines()[-5:] == [
        "300.0 MB for RUN /step/apt.sh install /step/runtime.txt: changed by openssl.",
        "1.5 GB for RUN /step/install nvidia-dnn: changed by moved, nccl.",
        "900.0 MB for RUN /step/install torch: rebuilt with the same Python packages.",
        "800.0 MB for RUN /step/install dependencies: changed by moved, rebuilt.",
        "200.0 MB for COPY /out/1/ /: its packages are not known.",
    ]
    assert json.loads(forms.as_json(compare(old, new)))["pulled"][-1]["packages"] == ["vllm"]


def test_an_override_is_not_blamed_for_the_layer_that_it_covers():
    old = release("abcdef", "3.0", dependencies="same==1\nsix==1")
    difference = compare(old, release("abcxyz", "3.0", dependencies="same==1", additions="six==2"))
    assert difference.causes(difference.pulled[0]) == []


def test_no_package_is_blamed_if_the_old_image_has_no_locks():
    difference = compare(release("abcdef", "3.0"), release("avwxyz", "3.0", torch="torch==2"))
    assert {difference.causes(layer) for layer in difference.pulled} == {None}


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
    return snapshot(**config)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_no_form_shows_a_secret(form):
    text = form(compare(snapshot(), configured("Zq1madeup")))
    assert "Zq1" not in text
    assert all(word in text for word in ("false", "8192", "--hf-token="))


def test_a_changed_secret_is_a_difference():
    changes = compare(configured("Zq1madeup"), configured("Zq2madeup")).changes
    assert [len(changes[section]) for section in ("variables", "labels", "settings")] == [9, 2, 3]
