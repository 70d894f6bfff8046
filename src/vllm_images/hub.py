"""The Hugging Face Hub: what a container needs to reach it, and whether it has a model for this user."""

import logging
import os
import re
from http import HTTPStatus
from typing import NamedTuple

from vllm_images import ui
from vllm_images.credentials import split_login
from vllm_images.network import Network, explain, on_loopback, require_http
from vllm_tools.common.model import hub as hub_client
from vllm_tools.spec.errors import ToolError

CA_IN_CONTAINER = "/etc/ssl/host-ca.pem"
_RENEW_TOKEN = "Run `hf auth login` again, or set HF_TOKEN to a valid token."
# Places on the host, which mean nothing in a container and would move its cache off the volume.
_HOST_PATH = re.compile(r"HF_HOME|HF_.*_(CACHE|PATH|DIR)")
_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Access(NamedTuple):
    token: str | None
    """The user's, unless the Hub rejects it: an expired one would be refused for a public model too."""
    problem: ToolError | None = None
    """What would stop the model from being downloaded."""


# For each endpoint, model and token. Locking, building and serving all need the answer, and ask once.
_granted: dict[tuple[str, str, str | None], Access] = {}


def token() -> str | None:
    from huggingface_hub import get_token

    try:
        return get_token()
    except Exception as error:  # It reads a file, and may ask an identity provider.
        ui.warn_once(f"your Hub token cannot be read ({type(error).__name__}). {_RENEW_TOKEN}")
        return None


def container_variables(network: Network) -> dict[str, str]:
    """The host's Hub, proxy and CA settings. Some are secrets."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if (name.startswith("HF_") and not _HOST_PATH.fullmatch(name)) or name in network.proxy_variables
    }
    if secret := token():
        variables["HF_TOKEN"] = secret
    if network.ca_file:
        variables |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), CA_IN_CONTAINER)
    return variables


def needs_loopback(network: Network) -> bool:
    """Whether a download goes through this machine's loopback, which a container on a bridge cannot reach."""
    return bool(network.loopback_proxies) or on_loopback(os.environ.get("HF_ENDPOINT", ""))


def is_model_name(model: str) -> bool:
    return bool(_MODEL_NAME.fullmatch(model))


def access(model: str, network: Network, file: str = "config.json") -> Access:
    """Also sets the Hub's client up for this host, so call it before any other use of that."""
    from huggingface_hub.utils.logging import set_verbosity
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if "HF_HUB_VERBOSITY" not in os.environ:
        set_verbosity(logging.ERROR)
        disable_progress_bars()
    endpoint = hub_client.endpoint()
    require_http(endpoint, "HF_ENDPOINT")
    if network.ca_file:
        os.environ["SSL_CERT_FILE"] = str(network.ca_file)
    if (key := (endpoint, model, token())) not in _granted:
        if (found := _ask(*key, file)).problem:
            return found
        _granted[key] = found
    return _granted[key]


def _ask(endpoint: str, model: str, secret: str | None, file: str, rejected: bool = False) -> Access:
    """Anyone may read a gated model's description, so this asks for a file."""
    from huggingface_hub import errors, get_hf_file_metadata

    if secret and not re.fullmatch(r"[!-~]+", secret):
        cause = "The Hugging Face token has characters that no token has."
        return Access(None, ToolError(cause, "Correct HF_TOKEN."))
    address = split_login(endpoint)[0]
    try:
        get_hf_file_metadata(f"{endpoint}/{model}/resolve/main/{file}", token=secret or False)
    except (errors.EntryNotFoundError, errors.RevisionNotFoundError):
        pass  # Not every model has a config.json or a main branch.
    except errors.HfHubHTTPError as error:
        if (status := error.response.status_code) == HTTPStatus.UNAUTHORIZED and secret:
            return _ask(endpoint, model, None, file, rejected=True)
        if status in (401, 403, 404):  # A server's own error may pass.
            gated = isinstance(error, errors.GatedRepoError)
            return Access(secret, _refusal(model, f"{address}/{model}", gated, bool(secret), rejected))
    except errors.OfflineModeIsEnabled:
        fix = "Unset HF_HUB_OFFLINE for one run, or give the path of a model folder."
        return Access(secret, ToolError(f"HF_HUB_OFFLINE is set, so {model} cannot be downloaded.", fix))
    except Exception as error:  # The client's HTTP library differs between its versions.
        fix = "Check the connection, HTTPS_PROXY, SSL_CERT_FILE and HF_ENDPOINT, or give a model folder."
        return Access(secret, ToolError(explain(address, error).cause, fix))
    if rejected:
        ui.warn(f"the Hub rejects your token, so {model} is requested without it. {_RENEW_TOKEN}")
    return Access(secret)


def _refusal(model: str, page: str, gated: bool, has_token: bool, rejected: bool) -> ToolError:
    if rejected:
        state = "is gated" if gated else "is private or does not exist"
        return ToolError(
            f"The Hub rejects your token, which may have expired, and {model} {state}.", _RENEW_TOKEN
        )
    if gated:
        return ToolError(
            f"{model} is gated, and {'your token has no access to it' if has_token else 'no token is set'}.",
            f"Ask for access at {page}, and set HF_TOKEN to a token of that account.",
        )
    return ToolError(
        f"The model {model} does not exist, or is private ({page}).",
        "Check its name. For a private model, set HF_TOKEN to a valid token that may read it.",
    )
