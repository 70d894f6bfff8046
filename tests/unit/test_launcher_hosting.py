"""The arguments that PORT and SageMaker's variables add."""

import pytest

from vllm_tools.image.start import hosting
from vllm_tools.spec.errors import ToolError

SERVICE = {
    "SM_VLLM_PORT": "tcp://192.0.2.1:80",
    "SM_VLLM_PORT_80_TCP_PROTO": "tcp",
    "SM_VLLM_SERVICE_HOST": "192.0.2.1",
    "SM_VLLM_METRICS_SERVICE_PORT_HTTP": "80",
}
HELD = {"IMAGE_MODEL": "a/b"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(hosting, "SAGEMAKER_MODEL", str(tmp_path / "model"))
    return tmp_path / "model"


def added(words, environ):
    return " ".join(hosting.added_arguments(["serve", *words.split()], words.split(), environ, print))


@pytest.mark.parametrize(
    ("words", "environ", "expected"),
    [
        ("a/b", {"PORT": "9000"}, "--port 9000"),
        ("", {"PORT": " 9000\r"}, "--port 9000"),
        ("a/b", {"PORT": ""}, ""),
        ("a/b --port=1", {"PORT": "http"}, ""),
        ("a/b --uds /tmp/socket", {"PORT": "9000"}, ""),
        ("a/b", {"SM_VLLM_SEED": "1"}, ""),
        ("", SERVICE, ""),
        ("", SERVICE | {"SM_VLLM_MODEL": "c/d", "PORT": "9000"}, "c/d --port 8080"),
        ("", {"SM_VLLM_MODEL": "c/d", "SM_VLLM_PORT": "81"}, "c/d --port 81"),
        ("", HELD | {"SAGEMAKER_BIND_TO_PORT": "9001"}, "--port 9001"),
        ("", HELD | {"SM_VLLM_MAX_MODEL_LEN": "8"}, "--max-model-len 8 --port 8080"),
        ("", HELD | {"SM_VLLM_ENFORCE_EAGER": "True"}, "--enforce-eager --port 8080"),
        ("", HELD | {"SM_VLLM_ENFORCE_EAGER": ""}, "--enforce-eager --port 8080"),
        ("", HELD | {"SM_VLLM_TRUST_REMOTE_CODE": "false"}, "--no-trust-remote-code --port 8080"),
        ("", HELD | {"SM_VLLM_DISABLE_LOG_STATS": "false"}, "--port 8080"),
    ],
)
def test_the_added_arguments(folder, words, environ, expected):
    assert added(words, environ) == expected


def test_a_port_in_a_config_file_wins(tmp_path):
    (config := tmp_path / "config.yaml").write_text("port: 1\n")
    assert added(f"--config {config}", {"PORT": "9000"}) == ""


@pytest.mark.parametrize("value", ["http", "0", "65536", "tcp://192.0.2.1:80", "$PORT"])
def test_a_bad_port_is_refused(value):
    with pytest.raises(ToolError, match="which is not a port"):
        added("a/b", {"PORT": value})


def test_a_value_stays_one_word(folder):
    template = "{{ a }}\n$(b) 'c'"
    assert template in hosting.added_arguments(
        ["serve"], [], HELD | {"SM_VLLM_CHAT_TEMPLATE": template}, print
    )


def test_the_model_folder_is_served_unless_it_is_empty(folder):
    folder.mkdir()
    assert added("", HELD) == "--port 8080"
    with pytest.raises(ToolError, match="There is no model in"):
        added("", {})
    (folder / "config.json").touch()
    assert added("", {}) == added("", HELD) == f"{folder} --port 8080"


@pytest.mark.parametrize(
    ("environ", "warns"),
    [
        ({"SM_VLLM_API_KEY": "s3cret"}, True),
        ({"VLLM_API_KEY": "s3cret"}, True),
        ({"VLLM_API_KEY": "s3cret", "OPEN_ROUTES": "/invocations"}, False),
        ({}, False),
    ],
)
def test_a_key_that_sagemaker_cannot_send(folder, capsys, environ, warns):
    added("", environ | {"SM_VLLM_MODEL": "c/d"})
    said = capsys.readouterr().out
    assert ("passes on no API key" in said) == warns
    assert "s3cret" not in said
