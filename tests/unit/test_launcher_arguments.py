"""Command lines: what the entrypoint runs, and the options that the launcher reads."""

import pytest

from vllm_tools.launcher import arguments, main


@pytest.mark.parametrize("words", [[], ["org/model", "--port", "1"], ["--model", "org/model"], ["gpt2"]])
def test_official_arguments_go_to_serve(words):
    assert main.command_for(words) == ["vllm", "serve", *words]


@pytest.mark.parametrize("words", [["vllm", "bench"], ["sh", "-c", "true"], ["/bin/sh"]])
def test_a_program_runs_as_it_is(words):
    assert main.command_for(words) == words


def test_a_model_that_looks_like_a_program_is_served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test").mkdir()
    (tmp_path / "model.gguf").touch(0o777)
    for model in ("test", "./model.gguf"):
        assert main.command_for([model]) == ["vllm", "serve", model]


def test_every_spelling_of_an_option():
    words = "m --port 1 --enforce-eager --port=9000 --ssl_certfile a=b.pem -tp 2 --help=all --headless"
    assert arguments.parse(words.split()) == {
        "port": "9000",
        "enforce-eager": "",
        "ssl-certfile": "a=b.pem",
        "tensor-parallel-size": "2",
        "help": "all",
        "headless": "",
    }


@pytest.mark.parametrize(
    ("text", "value"), [("1G", 1 << 30), ("1.5g", 1.5e9), ("512", 512), (".5", 0.5), ("lots", 7), ("", 7)]
)
def test_numbers_take_vllms_suffixes(text, value):
    assert arguments.Options(size=text).number("size", 7) == value


def test_the_command_line_wins_over_the_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text("port: 9000\nhost: '::'\nheadless: false\nenforce_eager: true\n")
    options = arguments.parse(["--port=9001", "--config", "c.yaml"], cwd=str(tmp_path))
    assert options == {"port": "9001", "host": "::", "enforce-eager": "", "config": "c.yaml"}


@pytest.mark.parametrize("content", [None, b"", b"- a list", b"port: [", b"\xff\x00"])
def test_a_bad_config_file_is_left_for_vllm_to_report(tmp_path, content):
    if content is not None:
        (tmp_path / "c.yaml").write_bytes(content)
    assert arguments.parse(["--config", "c.yaml"], cwd=str(tmp_path)) == {"config": "c.yaml"}
