import base64
import datetime
import ipaddress
import os
import shutil
import ssl

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.containers import free_port
from support.loopback import answering
from vllm_images import debian, host_apt, network
from vllm_images.network import Network, explain, host_network
from vllm_tools.spec.errors import ToolError

needs_apt = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")
pip_settings = network._pip_settings


@pytest.fixture(autouse=True)
def bare_host(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().startswith(("PIP_", "UV_", "PYPI_", "DEBIAN_", "SSL_", "REQUESTS_", "NETRC")):
            monkeypatch.delenv(name)
    for name in network.PROXY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setattr(host_apt, "codename", lambda: None)
    monkeypatch.setattr(host_apt, "ETC", tmp_path)
    monkeypatch.setattr(network, "SYSTEM_BUNDLES", ())
    monkeypatch.setattr(network, "_pip_settings", dict)


def certificate(path):
    """Writes a self-signed certificate for loopback with its key, and returns a server's context for it."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN={path.stem}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed.public_bytes(pem) + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def failure(host, url):
    with host.client() as client, pytest.raises(httpx.HTTPError) as caught:
        client.get(url).raise_for_status()
    return explain(url, caught.value)


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def test_a_bare_host_leaves_everything_to_the_tools():
    assert host_network() == Network()
    assert host_network().index_url.endswith("/simple")


def test_each_index_setting_wins_over_those_before_it(monkeypatch):
    monkeypatch.setattr(network, "_pip_settings", lambda: {"index-url": "https://example.com/file/"})
    assert host_network().index_url == "https://example.com/file"
    for name, label in (("UV_DEFAULT_INDEX", "company="), ("PIP_INDEX_URL", ""), ("PYPI_INDEX", "")):
        monkeypatch.setenv(name, f"{label}https://example.com/{name}")
        assert host_network().index_url == f"https://example.com/{name}"


def test_pip_reads_its_own_settings(monkeypatch, tmp_path):
    config = tmp_path / "pip.conf"
    config.write_text(
        "[global]\nindex-url=https://example.com/a\ncert=a\n[install]\nindex-url=https://example.com/b"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    monkeypatch.setenv("PIP_CERT", "it's.pem")
    assert pip_settings().items() >= {"index-url": "https://example.com/b", "cert": "it's.pem"}.items()


@pytest.mark.parametrize("url", ["file:///wheels", "example.com/simple", "https://me:s3cret/x@example.com"])
def test_a_mirror_that_is_not_http_is_refused_without_its_password(monkeypatch, url):
    monkeypatch.setenv("PYPI_INDEX", url)
    with pytest.raises(ToolError, match="Set PYPI_INDEX") as caught:
        host_network()
    assert "s3cret" not in str(caught.value)


def test_logins_leave_the_urls_and_go_only_to_their_own_host(monkeypatch, tmp_path):
    (tmp_path / ".netrc").write_text(
        "machine 127.0.0.1 login old password old\nmachine example.org login a password b\n"
        "default login all password everywhere\n"
    )
    (tmp_path / "auth.conf").write_text("machine https://example.net:8443/debian\nlogin c\npassword d\n")
    with answering({}) as server:
        monkeypatch.setenv("PYPI_INDEX", server.url.replace("://", "://me:s3cret%20%22x@"))
        host = host_network()
        with host.client() as client:
            client.get(host.index_url)
            client.get(host.index_url.replace("127.0.0.1", "localhost"))
    assert server.logins == [basic('me:s3cret "x'), None]
    assert host.logins == {
        "127.0.0.1": ("me", 's3cret "x'),
        "example.org": ("a", "b"),
        "example.net": ("c", "d"),
    }
    assert "s3cret" not in repr(host)


def test_the_systems_ca_and_pips_are_both_trusted(monkeypatch, tmp_path):
    contexts = [certificate(tmp_path / name) for name in ("system.pem", "pip.pem")]
    monkeypatch.setattr(network, "SYSTEM_BUNDLES", (tmp_path / "absent", tmp_path / "system.pem"))
    assert host_network().ca_file == tmp_path / "system.pem"
    with answering({}, contexts[1]) as server:
        assert "SSL_CERT_FILE" in failure(host_network(), server.url).fix

    monkeypatch.setattr(network, "_pip_settings", lambda: {"cert": str(tmp_path / "pip.pem")})
    host = host_network()
    for context in contexts:
        with answering({"/": (200, {}, b"ok")}, context) as server, host.client() as client:
            assert client.get(server.url).text == "ok"
    assert b"KEY" not in host.ca_file.read_bytes()
    assert host.ca_file.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("name", ["absent.pem", "text.pem"])
def test_an_unusable_ca_file_is_named(monkeypatch, tmp_path, name):
    (tmp_path / "text.pem").write_text("hello")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / name))
    with pytest.raises(ToolError, match=name):
        host_network()


def test_an_unusable_proxy_is_named(monkeypatch):
    monkeypatch.setenv("https_proxy", "gopher://127.0.0.1")
    with pytest.raises(ToolError, match="https_proxy"):
        host_network().client()


def test_failed_requests_are_told_apart():
    unreachable = failure(Network(), f"http://me:s3cret@127.0.0.1:{free_port()}/")
    assert unreachable.cause.startswith("Cannot reach http://127.0.0.1")
    with answering({"/private": (401, {}, b"")}) as server:
        assert "~/.netrc" in failure(Network(), f"{server.url}/private").fix
        assert "404" in failure(Network(), f"{server.url}/absent").cause


@needs_apt
@pytest.mark.parametrize("listed", [False, True], ids=["url", "mirror list"])
def test_debians_mirrors_are_found_among_the_hosts_sources(monkeypatch, tmp_path, listed):
    (tmp_path / "mirrors").write_text("# comment\nhttps://example.com/debian\tpriority:1\n")
    main = f"mirror+file:{tmp_path}/mirrors" if listed else "https://example.com/debian"
    (tmp_path / "sources.list").write_text(
        f"deb https://example.org/vendor bookworm main\ndeb {main} bookworm main\n"
        f"deb {main} bookworm-updates main\ndeb https://me:pw@example.net/security bookworm-security main\n"
    )
    (tmp_path / "apt.conf").write_text(
        f'Dir::Etc "{tmp_path}"; Acquire::http::Proxy "http://127.0.0.1:9";\n'
        'Acquire::AllowInsecureRepositories "true";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setattr(host_apt, "codename", lambda: "bookworm")
    host = host_network()
    assert host.debian_mirror == "https://example.com/debian"
    assert host.debian_security_mirror == "https://example.net/security"
    assert host.logins == {"example.net": ("me", "pw")}
    assert host_apt.connection_settings() == ['Acquire::http::Proxy "http://127.0.0.1:9";']
    monkeypatch.setenv("DEBIAN_MIRROR", "http://example.com/other")
    assert host_network().debian_mirror == "http://example.com/other"


def unpack_from(monkeypatch, tmp_path, url):
    """The error from asking the real apt for a package, after checking that nothing was left behind."""
    monkeypatch.setattr(host_apt, "connection_settings", lambda: ['Acquire::Retries "0";'])
    monkeypatch.setenv("DEBIAN_MIRROR", url)
    monkeypatch.setenv("DEBIAN_SECURITY_MIRROR", url)
    folder = tmp_path / "two words"
    (folder / "scratch-of-a-killed-run").mkdir(parents=True)
    with pytest.raises(ToolError) as caught:
        debian.unpack(host_network(), {"trixie": ["tini"]}, folder / "programs")
    assert list(folder.iterdir()) == []
    return caught.value


@needs_apt
def test_a_mirror_without_signatures_is_refused(monkeypatch, tmp_path):
    release = (200, {}, b"Suite: stable\nComponents: main\n")
    table = {f"/dists/{suite}/Release": release for suite in ("trixie", "trixie-updates", "trixie-security")}
    with answering(table, certificate(tmp_path / "ca.pem")) as server:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        error = unpack_from(monkeypatch, tmp_path, server.url)
    assert "not signed" in error.cause
    assert "signed files" in error.fix


@needs_apt
def test_apt_sends_the_login_and_a_refusal_is_explained(monkeypatch, tmp_path):
    table = {
        f"/dists/{suite}/InRelease": (401, {}, b"")
        for suite in ("trixie", "trixie-updates", "trixie-security")
    }
    with answering(table) as server:
        error = unpack_from(monkeypatch, tmp_path, server.url.replace("://", "://me:s3cret@"))
    assert set(server.logins) == {basic("me:s3cret")}
    assert "login" in error.fix
    assert "s3cret" not in str(error)


@needs_apt
def test_apt_explains_an_untrusted_mirror(monkeypatch, tmp_path):
    with answering({}, certificate(tmp_path / "ca.pem")) as server:
        assert "SSL_CERT_FILE" in unpack_from(monkeypatch, tmp_path, server.url).fix


@needs_apt
def test_apt_explains_an_unreachable_mirror(monkeypatch, tmp_path):
    assert "connection" in unpack_from(monkeypatch, tmp_path, f"http://127.0.0.1:{free_port()}").fix


def test_missing_mirrors_are_errors():
    with pytest.raises(ToolError, match="Set DEBIAN_MIRROR"):
        debian.sources(Network(), "trixie")
    with pytest.raises(ToolError, match="Set DEBIAN_SECURITY_MIRROR"):
        debian.sources(Network(debian_mirror="http://example.com"), "trixie")
