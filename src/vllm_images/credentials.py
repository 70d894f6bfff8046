"""Credentials in URLs and netrc files: reading them, and keeping them out of everything that is printed."""

import codecs
import netrc
import os
import re
import tempfile
from urllib.parse import unquote

Logins = dict[str, tuple[str, str]]

# After "user:", a password may hold any character. Digits alone are a port, unless an "@" comes before the path.
_LOGIN_IN_TEXT = re.compile(r"(?<=://)(?:[^/\s:@\[]*:(?!\d{1,5}\b|\s).*?@(?:[^/\s]*@)?|[^/\s]*@)")
_HOST = re.compile(r"([\w-]+(\.[\w-]+)+|localhost|\[[\da-f:]+\])(:\d+)?|[\w-]+:\d+", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r".*_(TOKEN|PASSWORD|API_KEY)")
# A shorter secret may be an ordinary word, so it is hidden only where it stands in a URL.
_UNMISTAKABLE = 8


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


def redact(text: str) -> str:
    """Remove the credentials from every URL in the text, and hide the secrets that the environment holds."""
    secrets = []
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name):
            secrets.append(value)
        elif "@" in value and ("://" in value or name.lower().endswith("_proxy")):
            login = split_login(value)[1]
            password = login.partition(":")[2]
            text = text.replace(f"{login}@" if password else f"://{login}@", "" if password else "://")
            secrets += [password, unquote(password)]
    text = _LOGIN_IN_TEXT.sub("", text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _UNMISTAKABLE:
            text = text.replace(secret, "***")
    return text


def netrc_text(logins: Logins) -> str:
    def word(text: str) -> str:
        if re.fullmatch(r'[^\s"\\#]+', text):
            return text
        return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'

    return "".join(
        f"machine {host} login {word(user)} password {word(password)}\n"
        for host, (user, password) in logins.items()
    )


def parse_netrc(text: str) -> Logins:
    """Return the named machines only, because a `default` entry would send its password to every host."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        hosts = netrc.netrc(file.name).hosts
    return {host: (user, password) for host, (user, _, password) in hosts.items() if host != "default"}


def read_netrc(content: bytes) -> Logins | int:
    """The entries of a user's netrc file, or the number of the first line that cannot be parsed."""
    # Python's parser trips over a comment that follows a blank line, so comments are emptied first.
    lines = [
        b"#" if line.lstrip().startswith(b"#") else line
        for line in content.removeprefix(codecs.BOM_UTF8).splitlines()
    ]

    def attempt(count: int) -> Logins | str:
        try:
            return parse_netrc(
                b"\n".join([*(line for line in lines[:count] if line != b"#"), b"\n"]).decode()
            )
        except netrc.NetrcParseError as error:
            return error.msg
        except UnicodeDecodeError:
            return "not UTF-8"

    result = attempt(len(lines))
    if not isinstance(result, str):
        return result
    # The parser's message may quote a password, and its line number is often off by one or more.
    return next(count for count in range(1, len(lines) + 1) if attempt(count) == result)
