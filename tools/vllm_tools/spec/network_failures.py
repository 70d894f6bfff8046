"""The cause and the fix of a failed download or push, whichever program reported it."""

import re

from vllm_tools.spec.errors import ToolError

_MIRRORS = "PYPI_INDEX, DEBIAN_MIRROR and the other variables in docs/network.md choose mirrors."
# Code: how apt, uv, pip, httpx, urllib or BuildKit reports the failure, its cause, and its fix.
# The first match wins, because a failure of an earlier kind also prints the later, more general messages.
NETWORK = {
    "disk-full": (
        r"no space left|enough free space",
        "The disk is full",
        "Free some space (`docker system df` shows what Docker holds) and try again: finished steps are cached. "
        "VLLM_IMAGES_STATE moves the private engine to another disk.",
    ),
    "untrusted-certificate": (
        r"invalid peer certificate|certificate.verif\w+.failed|certificate verify failed|x509: "
        r"|no system certificates",
        "A server's certificate is not trusted",
        "Set SSL_CERT_FILE to a PEM file that includes the CA which signed it. "
        "Plain `docker build` takes that file as --secret id=ca,src=FILE.",
    ),
    "hash-mismatch": (
        r"hash (sum )?mismatch|do not match the hashes",
        "A downloaded file is not the one that the lock names",
        "The copy at the source is damaged or was replaced. Repair it there, or use another mirror.",
    ),
    "refused": (
        r"\b40[13]\W+(unauthorized|forbidden)|\b401 error|User for \S+:|EOF when reading a line",
        "A server refused the request",
        "Put valid credentials for that host in ~/.netrc or in the mirror's URL. For a registry, run `docker login`.",
    ),
    "unsigned": (
        r"E: .* is not signed|NO_PUBKEY|signatures? (couldn't|were invalid|verification)",
        "A Debian mirror's signature cannot be verified",
        "Set DEBIAN_MIRROR to a mirror that serves Debian's own signed files, "
        "and update the host's debian-archive-keyring.",
    ),
    "push-failed": (
        r"failed to push|error writing (layer|config|manifest) blob",
        "The registry did not take the image or its cache",
        "Check the registry's address in --tag and --cache-to, and run `docker login` for it.",
    ),
    "base-unavailable": (
        r"failed to resolve source metadata",
        "The base image could not be pulled",
        "Set BASE_IMAGE to a Debian 13 image in a registry that you can reach.",
    ),
    "unreachable": (
        r"failed to fetch|error sending request|connection refused|NewConnectionError|dns error|timed out",
        "A mirror cannot be reached",
        f"Check the address, the connection and HTTPS_PROXY. {_MIRRORS}",
    ),
    "file-missing": (
        r"no solution found|no matching distribution|\b404\W+not found",
        "An index lacks a file",
        f"Check the address, have the file added there, or put the wheel in --wheelhouse. {_MIRRORS}",
    ),
}


def classify(report: str, default: str = "unreachable") -> str:
    """The code for another program's report of a failure."""
    return next((code for code, row in NETWORK.items() if re.search(row[0], report, re.IGNORECASE)), default)


def network_error(cause: str, code: str = "") -> ToolError:
    """Without a `code`, the cause must quote the other program's report."""
    code = code or classify(cause)
    return ToolError(cause, NETWORK[code][2], code=code)
