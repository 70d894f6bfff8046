"""Reads the cause and the fix out of a failed build's log."""

import re

from vllm_images.build.progress import Log
from vllm_images.errors import UserError

MIRRORS = "PYPI_INDEX, DEBIAN_MIRROR and the other variables in docs/network.md choose mirrors."
# Pattern in the failed step's output, cause, fix. The first match wins: a download that fails for one
# of the earlier reasons also prints the later, more general ones.
KNOWN = [
    (
        r"no space left on device|enough free space",
        "The engine's disk is full",
        "Free some space (`docker system df` shows what fills it) and build again: finished steps are cached.",
    ),
    (
        r"invalid peer certificate|certificate.verif\w+.failed|certificate verify failed|x509: ",
        "A server's certificate is not trusted",
        "Set SSL_CERT_FILE to a PEM file that includes the CA which signed it.",
    ),
    (
        r"hash (sum )?mismatch|do not match the hashes",
        "A downloaded file is not the one that the lock names",
        "Its copy at the source is damaged or was replaced. Repair it there, or use another mirror.",
    ),
    (
        r"\b40[13]\W+(unauthorized|forbidden)|\b401 error|User for \S+:|EOF when reading a line",
        "A server refused the request",
        "Put a valid login for that host in ~/.netrc, or for a registry run `docker login`.",
    ),
    (
        r"failed to push|error writing (layer|config|manifest) blob",
        "The registry did not take the image or its cache",
        "Check the registry's address in --tag and --cache-to, and run `docker login` for it.",
    ),
    (
        r"failed to resolve source metadata",
        "The base image could not be pulled",
        "Set BASE_IMAGE to a Debian 13 image in a registry that you can reach.",
    ),
    (
        r"failed to fetch|error sending request|connection refused|NewConnectionError|dns error|timed out",
        "A mirror cannot be reached",
        f"Check the address, the connection and HTTPS_PROXY. {MIRRORS}",
    ),
    (
        r"no solution found|no matching distribution",
        "An index lacks a locked file",
        f"Have it added there, or put the wheel in --wheelhouse. {MIRRORS}",
    ),
    (
        r"killed signal terminated|exit code: 137",
        "The build ran out of memory",
        "Give the engine at least 4 GB for each core.",
    ),
    (
        r"exec format error",
        "This engine cannot run programs of that architecture",
        "Build on a machine of that kind, or install qemu-user-static.",
    ),
]


def explain_failure(log: Log) -> UserError:
    lines = list(log.failed.lines) if log.failed else []
    errors = [line for line in log.closing if line.startswith("ERROR")]
    text = "\n".join(lines)
    where = f"\nStep: {log.failed.title}. Log: {log.path}" if log.failed else f"\nLog: {log.path}"

    # Our own tools know best, except where they only point at another program's message.
    own = re.search(r"^error: ((?:(?!^error: ).)*)\nfix: (.*)\Z", text, re.MULTILINE | re.DOTALL)
    if own and not own[2].startswith("see "):
        return UserError(own[1] + where, own[2])
    if log.failed and log.failed.title == "gate":
        return UserError(f"The gate stopped the build.\n{text}{where}", "Each fault above names its own fix.")
    for pattern, cause, fix in KNOWN:
        for number, line in enumerate(everything := lines + errors):
            if re.search(pattern, line, re.IGNORECASE):
                evidence = "\n".join(
                    everything[max(0, number - 3) : min(number + 6, len(lines) or number + 1)] or [line]
                )
                return UserError(f"{cause}:\n{evidence}{where}", fix)
    shown = (
        [line for line in lines if re.search(r"\berror\b", line, re.IGNORECASE)][:15] or lines[-15:] or errors
    )
    return UserError(
        "The build failed:\n" + "\n".join(shown) + where, "Put right what is reported, and build again."
    )
