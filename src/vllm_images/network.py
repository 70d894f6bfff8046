"""How this host reaches packages and models: its mirrors, CA, proxy and credentials."""

import ast
import hashlib
import os
import re
import ssl
import subprocess
import sys
from collections.abc import Generator
from dataclasses import dataclass, field
from ipaddress import ip_address
from netrc import NetrcParseError
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
from pip._internal.models.index import PyPI

from vllm_images import host_apt, paths, state, ui
from vllm_images.credentials import Logins, netrc_text, read_netrc, redact, split_login
from vllm_tools.common.download import Downloader
from vllm_tools.spec import secrets
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.network_failures import classify, network_error

PROXY_VARIABLES = [
    spelling
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
    for spelling in (name, name.lower())
]
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)


@dataclass(frozen=True)
class Network:
    """The URLs hold no credentials, so they can be printed. None stands for the tool's own default."""

    pypi_index: str | None = None
    debian_mirror: str | None = None
    debian_security_mirror: str | None = None
    ca_file: Path | None = None
    logins: Logins = field(default_factory=dict, repr=False)
    proxy_variables: list[str] = field(default_factory=list)

    @property
    def index_url(self) -> str:
        return self.pypi_index or PyPI.simple_url

    @property
    def netrc(self) -> str:
        return netrc_text(self.logins)

    @property
    def loopback_proxies(self) -> list[str]:
        """The proxy variables that name this machine's loopback, which a container on a bridge cannot reach."""
        return [name for name in _proxies(self.proxy_variables) if on_loopback(os.environ.get(name, ""))]

    @property
    def downloader(self) -> Downloader:
        return Downloader(self.index_url, self.ca_file, self.logins)

    def client(self) -> httpx.Client:
        try:
            return httpx.Client(
                verify=ssl.create_default_context(cafile=self.ca_file) if self.ca_file else True,
                auth=_LoginByHost(self.logins),
                follow_redirects=True,
                timeout=httpx.Timeout(60, connect=10),
            )
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise ToolError(
                f"The proxy set in {', '.join(self.proxy_variables)} cannot be used.",
                "Set it to an http:// or https:// URL, or unset it.",
            ) from error


class _LoginByHost(httpx.Auth):
    def __init__(self, logins: Logins) -> None:
        self.logins = logins

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        login = self.logins.get(request.url.host)
        if login and "Authorization" not in request.headers:
            yield from httpx.BasicAuth(*login).auth_flow(request)
        else:
            yield request


def host_network() -> Network:
    pip = _pip_settings()
    main, security = host_apt.mirrors()
    # uv allows a name in front: UV_DEFAULT_INDEX=company=https://...
    uv_index = re.sub(r"^[\w.-]+=", "", _setting("UV_DEFAULT_INDEX", "UV_INDEX_URL") or "")
    urls = {
        "PYPI_INDEX": _setting("PYPI_INDEX", "PIP_INDEX_URL") or uv_index or pip.get("index-url"),
        "DEBIAN_MIRROR": _setting("DEBIAN_MIRROR") or main,
        "DEBIAN_SECURITY_MIRROR": _setting("DEBIAN_SECURITY_MIRROR") or security,
    }
    logins = host_apt.logins() | _read_netrc(Path(os.environ.get("NETRC") or Path.home() / ".netrc"))
    clean = {}
    for variable, url in urls.items():
        if url:
            require_http(url, variable)
            clean[variable] = split_login(url)[0].rstrip("/")
            logins |= url_login(url)
    proxy_variables = [name for name in PROXY_VARIABLES if os.environ.get(name)]
    for name in _proxies(proxy_variables):
        _require_encoded_login(os.environ[name], name)
    return Network(
        pypi_index=clean.get("PYPI_INDEX"),
        debian_mirror=clean.get("DEBIAN_MIRROR"),
        debian_security_mirror=clean.get("DEBIAN_SECURITY_MIRROR"),
        ca_file=_ca_file(pip.get("cert")),
        logins=logins,
        proxy_variables=proxy_variables,
    )


def on_loopback(url: str) -> bool:
    """Whether the URL names this machine. A proxy's address may have no scheme."""
    address = split_login(url)[0]
    try:
        host = urlsplit(address if "://" in address else f"//{address}").hostname or ""
        if host == "localhost" or host.endswith(".localhost"):
            return True
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return False


def explain(url: str, error: Exception) -> ToolError:
    """Turn a failed request into its cause and fix."""
    url, reason = split_login(url)[0], redact(str(error)) or type(error).__name__
    if isinstance(error, httpx.HTTPStatusError):
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        if error.response.status_code in (401, 403):
            return network_error(f"{url} refused the request ({status}).", "refused")
        return network_error(f"{url} answered {status}.")
    if classify(reason) == "untrusted-certificate":
        return network_error(f"The certificate of {url} is not trusted ({reason}).")
    return network_error(f"Cannot reach {url} ({reason}).", "unreachable")


def _setting(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _pip_settings() -> dict[str, str]:
    """What `pip install` would use, from pip's files and its PIP_* variables."""
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    if listed.returncode:
        raise ToolError(
            f"pip cannot read its settings: {redact(listed.stdout + listed.stderr).strip()}",
            "Correct the file; `pip config debug` lists the ones it reads.",
        )
    return {
        key: ast.literal_eval(value)
        for section in ("global", "install", ":env:")
        for key, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listed.stdout, re.MULTILINE)
    }


def _proxies(variables: list[str]) -> list[str]:
    return [name for name in variables if name.upper() != "NO_PROXY"]


def _require_encoded_login(url: str, variable: str) -> None:
    """Other programs end the host's name at these characters, and would print the password as a bad address."""
    if re.search(r"[/?#\x00-\x1f]", split_login(url)[1]):
        raise ToolError(
            f"The credentials in {variable} hold a character that a URL cannot have there.",
            f"Set {variable} again with them percent-encoded: %2F for /, %3F for ?, %23 for # and %40 for @.",
        )


def require_http(url: str, variable: str) -> None:
    _require_encoded_login(url, variable)
    address = split_login(url)[0]
    try:
        parsed = httpx.URL(address)
        usable = parsed.scheme in ("http", "https") and bool(parsed.host)
    except httpx.InvalidURL:
        usable = False
    if not usable:
        # The value is not shown: in a malformed URL, any part may be a password.
        raise ToolError(
            f"The address given for {variable} is not an HTTP URL.",
            f"Set {variable} to an http:// or https:// URL, with any credentials in it percent-encoded.",
        )
    if secrets.is_secret("", address):
        raise ToolError(
            f"The path or the query of {variable} holds credentials, which an image or a lock would keep.",
            "Take them out, and put them in ~/.netrc. The token of a Hub mirror goes in HF_TOKEN.",
            code="credentials-in-argument",
        )


def url_login(url: str) -> Logins:
    address, login = split_login(url)
    user, _, password = login.partition(":")
    host = urlsplit(address).hostname
    return {host: (unquote(user), unquote(password))} if login and host else {}


def _read_netrc(path: Path) -> Logins:
    try:
        return read_netrc(path)
    except FileNotFoundError:
        return {}
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text"
    except NetrcParseError:  # Its message may quote a password.
        problem = (
            "has an entry that is not `machine HOST login USER password WORD`, with quotes around any space"
        )
    ui.warn_once(
        f"{path} {problem}, so none of its credentials are used. Correct it, or set NETRC to another file."
    )
    return {}


def _ca_file(pip_cert: str | None) -> Path | None:
    """One file with all that the host trusts: pip is often given a mirror's CA that the system lacks."""
    system = _setting("SSL_CERT_FILE") or next(filter(os.path.isfile, SYSTEM_BUNDLES), None)
    names = filter(None, (system, pip_cert, _setting("REQUESTS_CA_BUNDLE")))
    files = list(dict.fromkeys(Path(name).expanduser().resolve() for name in names))
    for file in files:
        try:
            ssl.create_default_context(cafile=file)
        except OSError as error:
            raise ToolError(
                f"{file} is not a readable file of CA certificates ({error.strerror}).",
                "Point SSL_CERT_FILE, REQUESTS_CA_BUNDLE and pip's `cert` (PIP_CERT) at PEM files, "
                "or unset them.",
            ) from error
    if len(files) < 2:
        return next(iter(files), None)
    return shared_bundle(*files)


def shared_bundle(*files: Path) -> Path:
    """The files' certificates, and no key kept beside them, in one file that a container's user can read."""
    pattern = rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----.*?-----END (?:TRUSTED )?CERTIFICATE-----"
    found = (block for file in files for block in re.findall(pattern, file.read_bytes(), re.DOTALL))
    content = b"\n".join(dict.fromkeys(found)) + b"\n"
    bundle = paths.state_dir() / "ca" / f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
    if not bundle.is_file() or bundle.read_bytes() != content:
        state.put(bundle, content)
    return bundle
