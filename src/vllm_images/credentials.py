"""Credentials in URLs and netrc files: reading them, and keeping them out of everything that is printed."""

import codecs
import netrc
import os
import re
import sys
import tempfile
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from vllm_tools.spec import secrets

Logins = dict[str, tuple[str, str]]

_HOST = re.compile(r"([\w-]+(\.[\w-]+)+|localhost|\[[\da-f:]+\])(:\d+)?|[\w-]+:\d+", re.IGNORECASE)


def split_login(url: str) -> tuple[str, str]:
    """The URL without its "user:password", and that text as written, whatever characters it holds."""
    scheme = match[0] if (match := re.match(r"\s*[\w+.-]+://", url)) else ""
    rest = url.removeprefix(scheme)
    authority = re.split(r"[/?#]", rest)[0]
    # Some indexes have an "@" in their path. It is known by a host in front of it, and by none after it.
    in_path = _HOST.fullmatch(authority.rpartition("@")[2]) or not re.search("[:@]", authority)
    if in_path and not _HOST.fullmatch(rest.rpartition("@")[2].partition("/")[0]):
        login = authority.rpartition("@")[0]
    else:
        login = rest.rpartition("@")[0]
    return scheme + rest.removeprefix(f"{login}@"), login


@lru_cache(maxsize=1)
def _replacements(variables: tuple[tuple[str, str], ...], words: tuple[str, ...]) -> dict[str, str]:
    logins, found = {}, secrets.secret_values(dict(variables), words)
    for name, value in variables:
        # Knowing that the value is one URL, this finds a password that other text would not give away.
        if "@" in value and ("://" in value or name.lower().endswith("_proxy")):
            login = split_login(value)[1]
            if password := login.partition(":")[2]:
                logins[f"{login}@"] = ""
                found += [each for each in (password, unquote(password)) if len(each) >= secrets.UNMISTAKABLE]
    return logins | dict.fromkeys(sorted(found, key=len, reverse=True), secrets.HIDDEN)


def redact(text: str) -> str:
    """Hide the secrets that the text gives away, and those in this command's environment and arguments."""
    for secret, shown in _replacements(tuple(os.environ.items()), tuple(sys.argv[1:])).items():
        text = text.replace(secret, shown)
    return secrets.hide(text)


def netrc_text(logins: Logins) -> str:
    def word(text: str) -> str:
        if re.fullmatch(r'[^\s"\\#]+', text):
            return text
        return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'

    return "".join(
        f"machine {host} login {word(user)} password {word(password)}\n"
        for host, (user, password) in logins.items()
    )


def read_netrc(path: Path) -> Logins:
    """The named machines only, because a `default` entry would send its password to every host."""
    # Python's parser takes only a path, and trips over a BOM and over a comment that follows a blank line.
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.writelines(f"{line.decode()}\n" for line in [*lines, b""] if not line.lstrip().startswith(b"#"))
        file.flush()
        hosts = netrc.netrc(file.name).hosts
    return {host: (user, password) for host, (user, _, password) in hosts.items() if host != "default"}
