"""The one rule for what is a secret: a value is one by its name, by its own shape, or by its place in a URL.

The launcher imports this on every start, so it stays clear of `packaging` and `dataclasses`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vllm_tools.spec.errors import ToolError

HIDDEN = "***"
# A shorter secret may be an ordinary word, so it is not searched for in other text.
UNMISTAKABLE = 8

# A name is read as words, so that neither TOKENIZERS_PARALLELISM nor --max-num-batched-tokens has the word TOKEN.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CERTAIN = re.compile(r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|(API|ACCESS|SECRET|PRIVATE|AUTH) ?KEY)S?\b")
_LIKELY = re.compile(
    r"(?<!TIK)TOKEN\b|\b(KEY|(DB|SSH)?PASS|PAT|CREDENTIALS?|CREDS|AUTH(ORIZATION)?|COOKIE|JWT)\b| PWD\b"
    r"|\b(API|ACCESS|AUTH|HF) TOKENS\b|\bOTLP (\w+ )?HEADERS\b"
)
# Names in which such a word means something else: a language model's tokens, a compiler's passes, a table's keys.
_OTHER_MEANING = re.compile(
    r"\b([BE]O[AIMSTV]|PAD|UNK|SEP|CLS|MASK|STOP|START|END|FIRST|LAST|NEXT|PER|FROM|IMAGE|AUDIO|VIDEO) TOKEN\b"
    r"|\b(PUBLIC|GPG|CACHE|CONFIG|SORT|PARTITION) KEY\b|\bPASS (CONFIG|MANAGER)\b|\b(POST|PRE|CUSTOM) PASS\b"
    r"|\bALLOW CREDENTIALS\b"
)
# The last word of a name that only says something about a secret, such as where it is.
_ABOUT = re.compile(
    r"\b(FILE|PATH|DIR|UR[IL]|ARN|ENDPOINT|NAME|IDS?|D?TYPE|MODE|METHOD|PREFIX|FORMAT|HELPER)$"
)
# vLLM accepts any abbreviation of an option, and these two take a secret whatever it looks like.
_VLLM_OPTION = re.compile(r"-*(api[-_]k(ey?)?|hf[-_]t(o(k(en?)?)?)?)")
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off|none|null", re.IGNORECASE)
# A path, another variable, a model's special token, or a value that is hidden already.
_STANDS_FOR = re.compile(
    r"(~|\.{0,2})/([a-z_.-]+|Users)(/[\w./@+-]*)?|\$[{(]?[A-Z_]*[})]?|<[^<>]*>|\[[A-Z]+\]|\*+"
)
_GENERATED = re.compile(r"(?=.*\d)(?=.*[A-Za-z]{2})[^\s/]{8,}")

# After "user:", a password may hold any character. Digits alone are a port, unless an "@" comes before the path.
_LOGIN = re.compile(
    r"(?<=://)(?:[^/\s:@\[\"]*:(?!\d{1,5}\b|\s)(?:(?!://).)*?@(?:[^/\s\"]*@)?"
    r"|(?<!ssh://)(?<!abfss://)[^/\s\"]*@)(?!sha\d+:)"
)
# A proxy's or a registry's address may have no scheme.
_BARE_LOGIN = re.compile(r"(?!mailto:)[\w.%-]+:[^/@\"\s]+@(?!sha\d+:)")
_QUERY = re.compile(r"(?<=[?&])([\w.-]+)=([^\s?&#\"']+)")
_SIGNATURE = re.compile(r"(.*-)?sig(nature)?", re.IGNORECASE)
# Tokens that their issuers mark, and the value of an Authorization header.
_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z\d]{30,}|gh[opsru]_\w{30,}|sk-[A-Za-z\d]{32,}|A[KS]IA[A-Z\d]{16}\b"
    r"|(?:github_pat_|glpat-|nvapi-|xox[abp]-|pypi-AgE|sk-(?:proj|ant|svcacct)-)[\w-]{20,}"
    r"|(?<!-)eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|(?<=\bBearer )(?=[\w.~+/-]*\d)[\w.~+/-]{8,}=*"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
# NAME=VALUE, "NAME": VALUE or --NAME VALUE inside a longer text, as in JSON, a list of headers or a command line.
_SETTING = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]+)(?:=(?!=)|\\?["']\s*:\s*|(?P<prose>: )|(?P<option> +)(?![ -]))"""
    r"""(?=\[?\\?(?P<quote>["'])?(?:Bearer |Basic )?"""
    r"""(?P<value>(?(quote)(?:(?!\\?(?P=quote)).)*|[^\\"',;&=\s\]{}]*=*)))"""
)
# The files and folders in which programs keep credentials.
_PRIVATE_NAME = re.compile(
    r"\.(aws|azure|docker|envrc|git-credentials|gnupg|kube|netrc|npmrc|pypirc|ssh)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|\.env(\.(?!example|sample|template).*)?|.*\.(p12|pfx)"
)


def _by_name(name: str, value: str) -> bool:
    if _SWITCH.fullmatch(value):
        return False
    if _VLLM_OPTION.fullmatch(name):
        return True
    words = _OTHER_MEANING.sub("-", " ".join(_WORD.findall(name)).upper())
    if _ABOUT.search(words) or _STANDS_FOR.fullmatch(value):
        return False
    if _CERTAIN.search(words):
        return True
    ends = [found.end() for found in _LIKELY.finditer(words)]
    # Inside a name, the word leaves it to the value: HF_TOKEN_READ, but --long-prefill-token-threshold.
    return bool(ends) and (ends[-1] == len(words) or bool(_GENERATED.fullmatch(value)))


def _is_secret_parameter(found: re.Match[str]) -> bool:
    return bool(_SIGNATURE.fullmatch(found[1])) or _by_name(found[1], found[2])


def hide(text: str) -> str:
    """Any text, such as a log, without the secrets in its URLs and those that are known by their shape."""
    text = _LOGIN.sub("", text)
    text = _QUERY.sub(lambda found: f"{found[1]}={HIDDEN}" if _is_secret_parameter(found) else found[0], text)
    return _SHAPE.sub(HIDDEN, text)


def _secret_settings(text: str) -> Iterator[re.Match[str]]:
    for found in _SETTING.finditer(text):
        name, value = found["name"], found["value"]
        if (found["option"] and not name.startswith("--")) or (
            found["prose"] and not _GENERATED.match(value)
        ):
            continue
        if _by_name(name, value):
            yield found


def hide_settings(text: str) -> str:
    """A command or a Dockerfile's instruction, also without the secrets that it sets by name."""
    parts, position = [], 0
    for found in _secret_settings(text := hide(text)):
        if found.start("value") >= position:
            parts += [text[position : found.start("value")], HIDDEN]
            position = found.end("value")
    return "".join([*parts, text[position:]])


def _secrets(name: str, value: str) -> Iterator[str]:
    """The value if it is a secret, and the secrets that it holds."""
    if _by_name(name, value):
        yield value
    for found in filter(None, (_BARE_LOGIN.match(value), *_LOGIN.finditer(value))):
        user, _, password = found[0].removesuffix("@").partition(":")
        yield password or user
    yield from (found[2] for found in _QUERY.finditer(value) if _is_secret_parameter(found))
    yield from _SHAPE.findall(value)
    if "{%" not in value:  # A chat template is a program, with keys and tokens of its own.
        yield from (found["value"] for found in _secret_settings(value))


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, a label or an option with this value is a secret, or holds one."""
    return any(_secrets(name, value))


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word's option, and the part of the word that is a value. An option may take several values."""
    name = ""
    for word in words:
        if option := re.match(r"\s*(--?[A-Za-z][\w.+-]*)(?:[=\s]|$)", word):
            name, word = option[1], word[option.end() :]
        yield name, word


def secret_options(words: Sequence[str]) -> list[str]:
    """The options of a command line that hold a secret. A secret before the first option has an empty name."""
    return list(dict.fromkeys(name for name, value in _options(words) if is_secret(name, value)))


def hide_options(words: Sequence[str]) -> list[str]:
    """A command line without its secrets."""
    return [
        word.removesuffix(value) + HIDDEN if is_secret(name, value) else word
        for word, (name, value) in zip(words, _options(words), strict=True)
    ]


def secret_values(environ: Mapping[str, str], words: Sequence[str] = ()) -> list[str]:
    """The secrets among these variables and arguments that are long enough to search for, the longest first."""
    values = {secret for setting in (*environ.items(), *_options(words)) for secret in _secrets(*setting)}
    return sorted((value for value in values if len(value) >= UNMISTAKABLE), key=len, reverse=True)


def is_private_name(name: str) -> bool:
    """Whether a file or a folder of this name is never part of a project."""
    return bool(_PRIVATE_NAME.fullmatch(name))


def is_secret_file(path: Path) -> bool:
    """Whether a file that is not code is named for a secret, as hf_token.txt is, or holds one."""
    if path.suffix not in ("", ".env", ".json", ".key", ".pem", ".txt") or not path.is_file():
        return False
    if path.suffix == ".env" or _by_name(path.stem, "text"):
        return True
    with path.open(errors="replace") as file:
        return bool(_SHAPE.search(file.read(16384)))


def refusal(what: str, fix: str) -> ToolError:
    """`what` names the place, and never holds the value."""
    return ToolError(
        f"{what} holds credentials, which anyone who pulls the image could read",
        fix,
        code="credentials-in-argument",
    )
