"""The one rule for what is a secret: what it finds, what it lets pass, and what it hides."""

import pytest

from vllm_tools.spec import secrets

WORD = "Zq1made7up"
HUB_TOKEN = "hf_" + "Zq1x" * 9
DIGEST = "sha256:" + "0a" * 32


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "HF_TOKEN_READ",
        "HF_TOKENS",
        "HUGGING_FACE_HUB_TOKEN",
        "VLLM_API_KEY",
        "VLLM_API_KEYS",
        "OPENAI_APIKEY",
        "PGPASSWORD",
        "DB_PASS",
        "MYSQL_PWD",
        "GITHUB_PAT",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AZURE_STORAGE_ACCOUNT_KEY",
        "OTEL_EXPORTER_OTLP_HEADERS",
        "api-token",
        "com.example.clientSecret",
        "--api-key",
        "--api_k",
        "--hf-tok",
    ],
)
def test_a_secret_is_known_by_its_name(name):
    assert secrets.is_secret(name, WORD)
    assert secrets.secret_values({name: WORD}) == [WORD]
    assert not secrets.is_secret(name, "")


@pytest.mark.parametrize(
    "value",
    [
        f"https://bob:{WORD}@h.example/x",
        f"https://{WORD}@h.example/x",
        f"redis://:{WORD}@cache:6379",
        f"bob:{WORD}@proxy.example:3128",
        f"https://h.example/simple?a=b&token={WORD}",
        f"https://h.example/a.whl?X-Amz-Signature={WORD}",
        f"Authorization=Bearer {WORD}",
        f"Authorization: Basic {WORD}",
        f"AccountName=a;AccountKey={WORD};EndpointSuffix=b",
        f'{{"url":"tcp://h:1","extra":{{"password":"{WORD}"}}}}',
        f"{{'api_key': ['{WORD}']}}",
        f"vllm serve m --api-key {WORD} --port 1",
    ],
)
def test_a_secret_is_found_inside_a_value(value):
    assert secrets.is_secret("SETTING", value)
    assert secrets.secret_values({"SETTING": value}) == [WORD]


@pytest.mark.parametrize(
    "setting",
    [
        "TOKENIZERS_PARALLELISM=false",
        "TIKTOKEN_ENCODINGS_BASE=/Data/o200k",
        "VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD=256",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
        "HF_TOKEN_PATH=token.txt",
        "AWS_WEB_IDENTITY_TOKEN_FILE=/var/run/token",
        "GOOGLE_APPLICATION_CREDENTIALS=/run/key.json",
        "OTEL_EXPORTER_OTLP_CLIENT_KEY=/etc/tls/key.pem",
        "NCCL_IB_PKEY=0x8001",
        "GPG_KEY=7169605F62C751356D05",
        "PWD=/Work/1",
        "DOCKER_HOST=ssh://me@builder",
        "WITH=tiktoken==0.9\ngoogle-auth==2.40.0rc1\na @ git+ssh://git@h.example/a.git@v1",
        f"BASE_IMAGE=vllm-auth:trixie@{DIGEST}",
        f"BASE=docker-image://debian:trixie@{DIGEST}",
        "MODEL=org/sk-bert-base-uncased-finetuned-squad-v2@main",
        "help=Contact: team@example.com",
        "description=Time to first token: short",
        "--max-num-batched-tokens=8192",
        "--long-prefill-token-threshold=2048",
        "--allow-credentials=org/model-7b",
        "--otlp-traces-endpoint=http://token-service:4317",
        "--lora-modules=auth=/models/lora",
        '--compilation-config={"pass_config":{"fuse_norm_quant":true},"encoder_cudagraph_token_budgets":[1024,2048]}',
        '--hf-overrides={"classifier_from_token":["A"],"num_key_value_heads":8,"think_token":"<think>"}',
        '--kv-events-config={"endpoint":"tcp://*:5557","topic":"kv@pod"}',
        "--chat-template={% set ns = namespace(key='role') %}{{ bos_token }}",
    ],
)
def test_an_ordinary_setting_passes(setting):
    assert not secrets.is_secret(*setting.split("=", 1))


@pytest.mark.parametrize(
    ("words", "option", "shown"),
    [
        (["--api-key", "a", "b", "--port", "1"], "--api-key", ["--api-key", "***", "***", "--port", "1"]),
        (["--api-key /a"], "--api-key", ["--api-key ***"]),
        (["m", "--hf-tok=a"], "--hf-tok", ["m", "--hf-tok=***"]),
        (["--tokenizer", "https://a:b@h.example"], "--tokenizer", ["--tokenizer", "***"]),
        ([HUB_TOKEN], "", ["***"]),
    ],
)
def test_a_command_line_names_and_hides_its_secrets(words, option, shown):
    assert secrets.secret_options(words) == [option]
    assert secrets.hide_options(words) == shown


def test_a_log_keeps_all_but_its_secrets():
    log = f"KeyError: 'a' at https://me:{WORD}@h.example/a?page=2&token={WORD} with {HUB_TOKEN}"
    assert secrets.hide(log) == "KeyError: 'a' at https://h.example/a?page=2&token=*** with ***"


def test_an_instruction_keeps_all_but_its_secrets():
    step = 'RUN A=1 DB_PASS="{}" HF_TOKEN=$T get --password {} --mount=type=secret,id=ca'
    assert secrets.hide_settings(step.format("two words", "b")) == step.format("***", "***")


@pytest.mark.parametrize(
    "piece", ["a", "A", " ", "a=", "a:", "a ", "://a:b", "?a", "eyJ-", "key=", "a='", "-"]
)
def test_a_long_value_is_read_to_its_end(piece):
    """A pattern that backtracks would not finish."""
    text = piece * 20_000
    assert secrets.secret_values({text: f"{text} {HUB_TOKEN}"}).count(HUB_TOKEN) == 1
    assert HUB_TOKEN not in secrets.hide_settings(f"{text} {HUB_TOKEN}")
