"""The Hugging Face Hub: what a container needs to reach it, and whether it has a model."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import httpx

from vllm_images.network import Network, explain, on_loopback, require_http, split_credentials
from vllm_tools.spec.errors import ToolError

CA_IN_CONTAINER = "/etc/ssl/host-ca.pem"
RENEW_TOKEN = "Run `hf auth login` again, or set HF_TOKEN to a valid token."
# Places on the host, which mean nothing in a container and would move its cache off the volume.
_HOST_PATH = re.compile(r"HF_HOME|HF_.*_(CACHE|PATH|DIR)")
_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def container_variables(network: Network, environ: Mapping[str, str]) -> dict[str, str]:
    """The host's Hub, proxy and CA settings. Some are secrets."""
    variables = {
        name: value
        for name, value in environ.items()
        if (name.startswith("HF_") and not _HOST_PATH.fullmatch(name)) or name in network.proxy_variables
    }
    if token := _token(environ):
        variables["HF_TOKEN"] = token
    if network.ca_file:
        variables |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), CA_IN_CONTAINER)
    return variables


def needs_loopback(network: Network, environ: Mapping[str, str]) -> bool:
    """Whether a download goes through this machine's loopback, which a container on a bridge cannot reach."""
    return bool(network.loopback_proxies) or on_loopback(environ.get("HF_ENDPOINT", ""))


def is_model_name(model: str) -> bool:
    return bool(_MODEL_NAME.fullmatch(model))


def why_unavailable(model: str, network: Network, environ: Mapping[str, str]) -> ToolError | None:
    """What would stop the model from being downloaded, if anything."""
    if _is_on(environ, "HF_HUB_OFFLINE"):
        return ToolError(
            f"HF_HUB_OFFLINE is set, so {model} cannot be downloaded.",
            "Unset HF_HUB_OFFLINE for one run, or give the path of a model folder.",
        )
    address = split_credentials(_endpoint(environ))[0]
    page = f"{address}/{model}"
    token = _token(environ)
    if token and not re.fullmatch(r"[!-~]+", token):
        return ToolError("The Hugging Face token has characters that no token has.", "Correct HF_TOKEN.")
    try:
        answer = _ask(model, network, environ, token)
        if rejected := bool(token) and answer.status_code == httpx.codes.UNAUTHORIZED:
            # The Hub refuses an expired token even for a public model.
            answer = _ask(model, network, environ, None)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return ToolError(
            explain(address, error).cause,
            "Check the connection, HTTPS_PROXY, SSL_CERT_FILE and HF_ENDPOINT, or serve a model folder.",
        )
    code = answer.headers.get("X-Error-Code")
    if rejected and _is_refusal(answer):
        state = "is gated" if code == "GatedRepo" else "is private or does not exist"
        return ToolError(
            f"The Hub rejects your token, which may have expired, and {model} {state}.", RENEW_TOKEN
        )
    if code == "GatedRepo":
        return ToolError(
            f"{model} is gated, and {'your token has no access to it' if token else 'no token is set'}.",
            f"Ask for access at {page}, and set HF_TOKEN to a token of that account.",
        )
    if _is_refusal(answer):
        return ToolError(
            f"The model {model} does not exist, or is private ({page} answered {answer.status_code}).",
            "Check its name. For a private model, set HF_TOKEN to a valid token that may read it.",
        )
    return None


def token_is_rejected(model: str, network: Network, environ: Mapping[str, str]) -> bool:
    with suppress(httpx.HTTPError):
        token = _token(environ)
        return bool(token) and _ask(model, network, environ, token).status_code == httpx.codes.UNAUTHORIZED
    return False


def _endpoint(environ: Mapping[str, str]) -> str:
    endpoint = environ.get("HF_ENDPOINT") or "https://huggingface.co"
    require_http(endpoint, "HF_ENDPOINT")
    return endpoint.rstrip("/")


def _ask(model: str, network: Network, environ: Mapping[str, str], token: str | None) -> httpx.Response:
    """Anyone may read a gated model's description, so this asks for a file."""
    with network.client() as client:
        return client.head(
            f"{_endpoint(environ)}/{model}/resolve/main/config.json",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=10,
        )


def _is_refusal(answer: httpx.Response) -> bool:
    """Not every model has a config.json or a main branch. Those, and a passing server error, are left to vLLM."""
    missing_file = answer.headers.get("X-Error-Code") in ("EntryNotFound", "RevisionNotFound")
    return answer.status_code in (401, 403, 404) and not missing_file


def _token(environ: Mapping[str, str]) -> str | None:
    """From the variable, or else from the file that `hf auth login` writes."""
    if token := environ.get("HF_TOKEN") or environ.get("HUGGING_FACE_HUB_TOKEN"):
        return token.strip()
    home = environ.get("HF_HOME") or Path(environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    with suppress(OSError, UnicodeDecodeError):
        return Path(environ.get("HF_TOKEN_PATH") or Path(home, "token")).expanduser().read_text().strip()
    return None


def _is_on(environ: Mapping[str, str], name: str) -> bool:
    return environ.get(name, "").upper() in ("1", "ON", "YES", "TRUE")
