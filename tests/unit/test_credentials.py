"""No password is printed, whatever it holds and wherever it is set, and a bad netrc file stops nothing."""

import os
import sys
from urllib.parse import quote

import pytest
from typer.testing import CliRunner

from vllm_images import cli, hub, network, ui
from vllm_images.acceptance.results import Case, junit
from vllm_images.build.progress import follow
from vllm_images.build.recipe import make_recipe
from vllm_images.build.request import Request
from vllm_images.credentials import redact, split_login
from vllm_images.model import Model
from vllm_images.network import Network, host_network, url_login
from vllm_images.report.inventory import assemble
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.findings import Finding

PASSWORDS = [f"Zq1{middle}Xv2" for middle in ("", "/", "#", "?", "@", " ", "@a/", "[", ":", "\n", '"', "é")]
PASSWORDS += ["8080/Xv2", "Zq1@example.org/Xv2"]
VARIABLES = [
    *("PYPI_INDEX", "PIP_INDEX_URL", "UV_DEFAULT_INDEX", "DEBIAN_MIRROR", "DEBIAN_SECURITY_MIRROR"),
    *(
        "TORCH_INDEX",
        "VLLM_INDEX",
        "GITHUB_MIRROR",
        "FLASHINFER_INDEX",
        "HTTPS_PROXY",
        "http_proxy",
        "BASE_IMAGE",
    ),
]
ENTRY = b"machine mirror.example login me password Zq1Xv2"


@pytest.fixture(autouse=True)
def bare_host(monkeypatch, tmp_path):
    for name in (*VARIABLES, *network.PROXY_VARIABLES, "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(network.host_apt, "ETC", tmp_path)
    monkeypatch.setattr(network, "_pip_settings", dict)
    monkeypatch.setattr(network, "_ca_file", lambda _: None)


def printed(*options):
    """All that `build --print` says, with its error if it has one."""
    done = CliRunner().invoke(cli.app, ["build", "--print", *options])
    assert done.exception is None or isinstance(done.exception, ToolError), done.exception
    return done.output + str(done.exception or "")


def hidden(text):
    return "Zq1" not in text and "Xv2" not in text


@pytest.mark.parametrize("variable", VARIABLES)
def test_no_variable_gives_its_password_away(monkeypatch, variable):
    options = ["--device=cuda"] if variable == "FLASHINFER_INDEX" else ["--sources=upstream"]
    for value in (f"{scheme}me:{word}@mirror.example/x" for word in PASSWORDS for scheme in ("https://", "")):
        monkeypatch.setenv(variable, value)
        assert hidden(printed(*options)), value


@pytest.mark.parametrize("password", PASSWORDS)
def test_a_percent_encoded_password_arrives_intact(monkeypatch, password):
    monkeypatch.setenv("PYPI_INDEX", f"https://me:{quote(password, safe='')}@mirror.example/simple")
    host = host_network()
    assert (host.index_url, host.logins) == (
        "https://mirror.example/simple",
        {"mirror.example": ("me", password)},
    )


@pytest.mark.parametrize("variable", ["PYPI_INDEX", "VLLM_INDEX", "HTTPS_PROXY"])
def test_a_password_that_would_be_read_as_a_host_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "http://me:Zq1/Xv2@mirror.example")
    assert f"Set {variable} again with them percent-encoded" in printed("--sources=upstream")


@pytest.mark.parametrize("password", PASSWORDS)
def test_the_hubs_address_does_not_give_its_password_away(monkeypatch, password):
    monkeypatch.setenv("HF_ENDPOINT", f"http://me:{password}@127.0.0.1:9")
    try:
        problem = hub.access("a/b", Network()).problem
    except ToolError as error:
        problem = error
    assert problem
    assert hidden(str(problem))


@pytest.mark.parametrize("password", ["Zq1/Xv2", "Zq1 Xv2", "Zq1#Xv2", "Zq1@Xv2"])
def test_a_requirement_does_not_give_its_password_away(password):
    said = printed("--sources=upstream", "--with", f"a @ https://me:{password}@mirror.example/a.whl")
    assert "Fix: " in said
    assert hidden(said)


@pytest.mark.parametrize("variable", ["PYPI_INDEX", "DEBIAN_MIRROR", "TORCH_INDEX", "GITHUB_MIRROR"])
def test_a_token_in_a_mirrors_query_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "https://mirror.example/x?token=Zq1Xv2")
    said = printed("--sources=upstream")
    assert f"{variable} holds credentials" in said
    assert hidden(said)


def test_the_hubs_password_is_refused_although_the_hub_is_not_asked(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "https://me:Zq1Xv2@hub.example")
    with pytest.raises(ToolError, match="HF_ENDPOINT holds credentials"):
        make_recipe(Request(sources="pypi", model=Model("a/b")), Network(), "x86_64")


@pytest.mark.parametrize("label", ["api-token=Zq1Xv2", "source=https://me:Zq1Xv2@git.example/a"])
def test_a_label_with_a_secret_is_refused(label):
    said = printed("--sources=upstream", "--label", label)
    assert "holds credentials" in said
    assert hidden(said)


def test_a_caches_key_is_not_printed():
    said = printed("--sources=upstream", "--cache-to", "type=s3,secret_access_key=Zq1Xv2,bucket=a")
    assert "--cache-to=type=s3,secret_access_key=***,bucket=a" in said


def test_a_junit_file_holds_no_secret_of_the_commands_arguments_or_environment(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["vllm-images", "test", "--", "--api-key", "Zq1madeup"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "Xv2madeup")
    result = Case("server", Finding("start", "fault", "it stopped", ["given Zq1madeup and Xv2madeup"]))
    assert b"given *** and ***" in junit("image", [result])


def test_a_report_holds_no_secret_of_a_layers_command():
    history = [{"Size": "1", "CreatedBy": "RUN DB_PASS=Zq1 hf download --token Xv2 a/b", "Comment": ""}]
    found = {"locks": {}, "record": "", "loose": {}, "packages": [], "distro": "", "distro_version": ""}
    (layer,) = assemble("image", {}, history, found).layers
    assert layer.command == "RUN DB_PASS=*** hf download --token *** a/b"


def test_what_other_programs_print_is_cleaned_for_the_terminal_and_the_log(monkeypatch, capsys):
    monkeypatch.setenv("ALL_PROXY", "me:1 Zq1%2FXv2@proxy.example:3128")
    monkeypatch.setenv("HF_TOKEN", "hf_Zq1Xv2")
    lines = [f"bad proxy {os.environ['ALL_PROXY']}", "password '1 Zq1/Xv2'", "Bearer hf_Zq1Xv2"]
    _, log = follow(["/bin/sh", "-c", 'printf "%s\\n" "$@"', "sh", *lines], {}, verbose=True)
    ui.say(lines[0])
    ui.warn(lines[1])
    assert log.path.read_text() == "bad proxy proxy.example:3128\npassword '***'\nBearer ***\n"
    assert hidden(capsys.readouterr().err)


@pytest.mark.parametrize(
    "text",
    [
        "a @ git+https://example.com/a.git@v1.0",
        "http://example.com:8080/a failed; write to help@example.com",
        "http://[::1]:80/a@b",
        "http://example.com: refused by a@b",
    ],
)
def test_text_without_credentials_is_left_alone(text):
    assert redact(text) == text


def test_an_at_sign_in_the_path_is_not_a_login():
    assert split_login("http://nexus:8081/feed@Local/simple") == ("http://nexus:8081/feed@Local/simple", "")
    assert url_login("https://me:pw@example.com/feed@Local/simple") == {"example.com": ("me", "pw")}


@pytest.mark.parametrize(
    "content",
    [
        b"\n# two words\n" + ENTRY + b"\n",
        b"\xef\xbb\xbf" + ENTRY,
        b"# d\xe9p\xf4t\n" + ENTRY,
        ENTRY.replace(b" login", b"\r\n  # two words\r\n  login") + b"\r\n",
        b"macdef init\ncd pub\n# remark\nls\n\n" + ENTRY,
    ],
    ids=["comment after a blank line", "BOM", "Latin-1 comment", "CRLF", "macro"],
)
def test_a_netrc_that_other_tools_read_is_used(tmp_path, capsys, content):
    (tmp_path / "netrc").write_bytes(content)
    assert host_network().logins == {"mirror.example": ("me", "Zq1Xv2")}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            b"# mail\n\nmachine a login b password c # remark\n" + ENTRY + b" port 25\n" + ENTRY,
            "has an entry",
        ),
        (b"machine a\nlogin b\npassword two Zq1Xv2\n", "has an entry"),
        (ENTRY + b"\n" + ENTRY + b"\xe9\n", "is not UTF-8"),
        (ENTRY + b"\nmachine", "has an entry"),
    ],
    ids=["unknown keyword", "unquoted space", "Latin-1 password", "cut short"],
)
def test_a_netrc_that_cannot_be_parsed_gets_one_warning(tmp_path, content, cause):
    (tmp_path / "netrc").write_bytes(content)
    said = printed("--sources=upstream") + printed("--sources=upstream")
    assert said.count(f"warning: {tmp_path}/netrc {cause}") == 1
    assert said.count("docker buildx build") == 2
    assert hidden(said)


def test_a_netrc_that_cannot_be_read_gets_a_warning(tmp_path, capsys):
    (tmp_path / "netrc").mkdir()
    assert host_network().logins == {}
    assert f"{tmp_path}/netrc cannot be read" in capsys.readouterr().err
