"""Command lines: what the entrypoint runs, and the options that the launcher reads."""

import subprocess
import sys

import pytest

from support.launcher import API_SERVER
from vllm_tools.image.start import arguments, commands, main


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
    assert options == {
        "port": "9001",
        "host": "::",
        "no-headless": "",
        "enforce-eager": "",
        "config": "c.yaml",
    }


def test_an_abbreviation_is_its_option():
    line = "--api-k a b --revis v2 --reasoning-parser x --kv-cache-memory 1G -sc.num_speculative_tokens 2"
    words = line.split()
    assert list(arguments.parse(words)) == [
        *("api-key", "revision", "reasoning-parser", "kv-cache-memory-bytes"),
        "speculative-config.num_speculative_tokens",
    ]
    assert arguments.without(words, ["api-key", "speculative-config"]) == words[3:-2]


@pytest.mark.parametrize("content", [None, b"", b"- a list", b"port: [", b"\xff\x00"])
def test_a_bad_config_file_is_left_for_vllm_to_report(tmp_path, content):
    if content is not None:
        (tmp_path / "c.yaml").write_bytes(content)
    assert arguments.parse(["--config", "c.yaml"], cwd=str(tmp_path)) == {"config": "c.yaml"}


@pytest.mark.parametrize("has_ray", [False, True])
def test_serve_is_vllms_unless_it_is_one_of_rays_commands(tmp_path, monkeypatch, has_ray):
    monkeypatch.setenv("PATH", str(tmp_path))
    if has_ray:
        (tmp_path / "serve").touch(0o755)
    for words in (["serve"], ["serve", "org/model", "--port", "1"], ["serve", "--help"]):
        assert main.command_for(words) == ["vllm", *words]
    assert main.command_for(["serve", "run", "app:main"])[0] == ("serve" if has_ray else "vllm")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"python3 -m {API_SERVER} --model m", "--model m"),
        (f"/opt/venv/bin/python3.13 -u -X faulthandler -Wignore -m {API_SERVER} --model m", "--model m"),
        (f"python -um{API_SERVER} --model m", "--model m"),
        (f"python --check-hash-based-pycs never -m {API_SERVER} -m", "-m"),
        ("python -m vllm.entrypoints.launchers.api_server.entry m", "m"),
        ("python -m vllm.entrypoints.cli.main serve m", "m"),
        ("python -m vllm.entrypoints.grpc_server --port 1", "--grpc --port=50051 --port 1"),
        ("python /site/vllm/entrypoints/openai/api_server.py m", "m"),
        ("python /opt/venv/bin/vllm serve m", "m"),
        (f"python -I {commands.TOOLS}/bin/vllm serve m", None),
        (f"python -I {commands.TOOLS}/bin/vllm-entrypoint python -m {API_SERVER}", None),
        ("python /opt/venv/bin/vllm bench serve", None),
        ("python -m vllm.entrypoints.openai.run_batch", None),
        ("python benchmark.py vllm serve m", None),
        ("python my/api_server.py", None),
        (f"python -c {API_SERVER}", None),
        (f"echo -m {API_SERVER}", None),
        ("python -m", None),
        ("python", None),
    ],
)
def test_python_commands_that_start_the_server(command, expected):
    assert commands.python_server(command.split()) == (expected and expected.split())


@pytest.mark.parametrize("flags", ["", "-I", "-E", "-P", "-uX utf8"])
@pytest.mark.parametrize("program", ["-m show", "tools/show.py"])
def test_the_import_path_is_the_one_that_python_uses(tmp_path, monkeypatch, flags, program):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools").mkdir()
    for file in ("show.py", "tools/show.py"):
        (tmp_path / file).write_text("import sys; print(*sys.path)")
    command = [sys.executable, *flags.split(), *program.split()]
    pythonpath = f"{tmp_path}/tools:relative"
    done = subprocess.run(command, env={"PYTHONPATH": pythonpath}, capture_output=True, text=True)
    used = [folder for folder in done.stdout.split() if folder.startswith(str(tmp_path))]
    assert commands.import_path(command, pythonpath, safe_path=False) == used


@pytest.mark.parametrize(
    ("words", "model"),
    [
        ("a --model b", "a"),
        ("--port 1 --model=b", "b"),
        ("--port 1 a", "a"),
        ("--port=1 a", "a"),
        ("--port 1", ""),
        ("--enforce-eager a --port 1", "a"),
        ("--cudagraph-capture-sizes 1 2", ""),
        ("--model b --served-model-name x y", "b"),
        ("", ""),
    ],
)
def test_the_models_name(words, model):
    assert arguments.model(words.split(), arguments.parse(words.split())) == model
