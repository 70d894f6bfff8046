"""Which servers get the key's middleware, which are refused, and what the middleware lets through."""

import asyncio
from types import SimpleNamespace

import pytest

from vllm_tools.image.start import api_key
from vllm_tools.image.start.key_middleware import RequireKey
from vllm_tools.spec.errors import ToolError

KEY = {"VLLM_API_KEY": "s3cret"}
PREFLIGHT = {"origin": "https://example.com", "access-control-request-method": "POST"}


@pytest.fixture
def enforce(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def enforce(words, environ, config=""):
        (tmp_path / "c.yaml").write_text(config)
        command = ["vllm", "serve", "m", *words]
        return api_key.enforce(command, command[2:], environ)[len(command) :]

    return enforce


@pytest.mark.parametrize(
    ("words", "environ", "config"),
    [
        ([], KEY, ""),
        (["--api-key", "a", "b"], {}, ""),
        (["--api_key=a"], {"VLLM_API_KEY": ""}, ""),
        (["--api-k", "a"], {}, ""),
        (["--config", "c.yaml"], {}, "api-key: [a, b]"),
        (["--config", "c.yaml"], {}, "api_ke: 123"),
        (["--config", "c.yaml"], KEY, "grpc: false"),
        (["--middleware", "mine.Logger"], KEY | {"OPEN_ROUTES": "/version, /static/*"}, ""),
        ([], KEY | {"VLLM_USE_RUST_FRONTEND": "0"}, ""),
        (["--headless"], KEY | {"VLLM_USE_RUST_FRONTEND": "1"}, ""),
    ],
)
def test_a_server_with_a_key_gets_the_middleware(enforce, words, environ, config):
    assert enforce(words, environ, config) == [api_key.MIDDLEWARE]


@pytest.mark.parametrize(
    ("words", "environ"),
    [
        (["--api-server-count", "2"], {}),
        (["--grpc"], {}),
        (["--config", "c.yaml"], {"VLLM_USE_RUST_FRONTEND": "1"}),
        (["--help"], {"VLLM_API_KEY": ""}),
    ],
)
def test_any_other_command_is_unchanged(enforce, words, environ):
    assert enforce(words, environ, "port: 1") == []


@pytest.mark.parametrize(
    ("words", "environ", "config", "cause"),
    [
        ([], {"VLLM_API_KEY": ""}, "", "VLLM_API_KEY is empty"),
        (["--api-key", ""], KEY, "", "--api-key is empty"),
        (["--api-key="], {}, "", "--api-key is empty"),
        (["--config", "c.yaml"], {}, "api-key:", "--api-key is empty"),
        (["--config", "c.yaml"], {}, "api-key: false", "--api-key is empty"),
        (["--config", "c.yaml"], {}, "api-key: []", "--api-key is empty"),
        (["--config", "c.yaml"], {}, "api-key: ['', '']", "--api-key is empty"),
        ([], {"VLLM_API_KEY": "s3cret\n"}, "", "white space"),
        (["--config=c.yaml"], {}, "api-key: s3cret", "vLLM ignores"),
        (["--conf", "c.yaml"], {}, "api-key: s3cret", "vLLM ignores"),
        (["--grpc", "--headless"], KEY, "", "gRPC"),
        (["--grpc-port=50051"], KEY, "", "gRPC"),
        (["--config", "c.yaml"], {}, "{api-key: s3cret, grpc: true}", "gRPC"),
        ([], KEY | {"VLLM_USE_RUST_FRONTEND": "1"}, "", "Rust"),
        ([], KEY | {"VLLM_USE_RUST_FRONTEND": "auto"}, "", "Rust"),
        ([], KEY | {"OPEN_ROUTES": "version"}, "", "cannot open version"),
        ([], KEY | {"OPEN_ROUTES": "/load,/v1/models"}, "", "cannot open /v1/models"),
    ],
)
def test_a_key_that_would_not_protect_is_refused(enforce, words, environ, config, cause):
    with pytest.raises(ToolError, match=cause) as refusal:
        enforce(words, environ, config)
    assert "s3cret" not in str(refusal.value)


def outcome(path, headers=None, keys=("a", "b"), **scope):
    """The status of a refusal, or what else happened."""
    seen = []

    async def record(message, *_):
        seen.append(message.get("status") or ("passed" if "app" in message else message["type"]))

    scope = {"type": "http", "method": "POST", "path": path} | scope
    scope["headers"] = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
    scope["app"] = SimpleNamespace(state=SimpleNamespace(args=SimpleNamespace(api_key=keys)))
    asyncio.run(RequireKey(record)(scope, None, record))
    return seen[0]


@pytest.mark.parametrize(
    ("path", "headers", "more", "expected"),
    [
        ("/invocations", {}, {}, 401),
        ("/invocations", {"authorization": "Bearer a"}, {}, "passed"),
        ("/invocations", {"authorization": "bearer b"}, {}, "passed"),
        ("/invocations", {"authorization": "Basic a"}, {}, 401),
        ("/invocations", {"authorization": "Bearer é"}, {}, 401),
        ("/invocations", {"authorization": "Bearer s3cret"}, {}, 401),
        ("/invocations", {"authorization": "Bearer s3cret"}, {"keys": None}, "passed"),
        ("/invocations", {"authorization": "Bearer "}, {"keys": ["", "a"]}, 401),
        ("/health", {}, {}, "passed"),
        ("/health_generate", {}, {}, 401),
        ("/llm/metrics", {}, {"root_path": "/llm"}, "passed"),
        ("/metrics", {}, {"root_path": "/m"}, "passed"),
        ("/llm/pooling", {}, {"root_path": "/llm"}, 401),
        ("/version", {}, {}, "passed"),
        ("/static/a.css", {}, {}, "passed"),
        ("/pooling", PREFLIGHT, {"method": "OPTIONS"}, "passed"),
        ("/pooling", PREFLIGHT, {}, 401),
        ("/pooling", {}, {"method": "OPTIONS"}, 401),
        ("/live", {}, {"type": "websocket"}, "websocket.close"),
        ("/live", {"authorization": "Bearer a"}, {"type": "websocket"}, "passed"),
        ("", {}, {"type": "lifespan"}, "passed"),
    ],
)
def test_what_the_middleware_admits(monkeypatch, path, headers, more, expected):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    monkeypatch.setenv("OPEN_ROUTES", "/version,/static/*")
    assert outcome(path, headers, **more) == expected
