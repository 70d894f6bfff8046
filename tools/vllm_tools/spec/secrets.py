"""The one rule for what is a secret: a value is one by its name, by its own shape, or by its place in a URL.

The launcher imports this on every start, so it stays clear of `packaging` and `dataclasses`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from vllm_tools.errors import ToolError

HIDDEN = "***"
# A shorter secret may be an ordinary word, so it is not searched for in other text.
UNMISTAKABLE = 8

# A name is read as words, so that neither TOKENIZERS_PARALLELISM nor --max-num-batched-tokens has the word TOKEN.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r"\w*(PASSWORD|PASSWD|PASSPHRASE|SECRET|APIKEY)S?|\w*TOKEN|KEY|PASS|CREDENTIALS?|AUTH(ORIZATION)?|COOKIE"
)
# Names in which such a word means something else: a language model's tokens, a compiler's passes, a table's keys.
_OTHER_MEANING = re.compile(
    r"\b([BE]O[AIMSTV]|PAD|UNK|SEP|CLS|MASK|STOP|START|END|FIRST|LAST|NEXT|PER|IMAGE|AUDIO|VIDEO|STEP|AS|TO) TOKEN\b"
    r"|\b(PUBLIC|GPG|CACHE|SORT|HASH|PARTITION|JSON|LOCK) KEY\b|\bPASS (CONFIG|MANAGER)\b|\b(POST|PRE|CUSTOM) PASS\b"
)
# The last word of a name that only says something about a secret, such as where it is.
_ABOUT = re.compile(r"FILE|PATH|DIR|UR[IL]|ENDPOINT|NAME|IDS?|TYPE|MODE|METHOD|PREFIX|FORMAT|HELPER|BACKEND")
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off|none|null", re.IGNORECASE)
_NUMBER_OR_PATH = re.compile(r"-?[\d.]+\w?|\.{0,2}/[\w./-]*")

# After "user:", a password may hold any character. Digits alone are a port, unless an "@" comes before the path.
_LOGIN = re.compile(r"(?<=://)(?:[^/\s:@\[]*:(?!\d{1,5}\b|\s).*?@(?:[^/\s]*@)?|[^/\s]*@)")
_QUERY = re.compile(r"(?<=[?&])([\w.-]+)=([^\s&#\"']+)")
_SIGNATURE = re.compile(r"(.*-)?sig(nature)?|jwt", re.IGNORECASE)
# Tokens that their issuers mark, and the value of an Authorization header.
_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z\d]{30,}|gh[opsru]_\w{30,}|(?:github_pat_|glpat-|nvapi-|xox[abp]-|pypi-AgE)[\w-]{20,}"
    r"|sk-(?:proj-|ant-)?[\w-]{32,}|A[KS]IA[A-Z\d]{16}\b|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|(?<=\bBearer )(?=[\w.~+/-]*\d)[\w.~+/-]{8,}=*"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
# NAME=VALUE or "NAME": VALUE inside a longer value, as in JSON, a list of headers or a command line.
_PAIR = re.compile(r"""(?<![\w.-])([\w.-]+)\\?["']?\s*[=:]\s*(?=[\[\\"' ]*([^\\"',;&\s\]}{]*))""")
_OPTION = re.compile(r"(?<!\S)--([\w.-]+)(?=\s+(?!--)(\S+))")
# vLLM accepts any abbreviation of an option, and these two take a secret whatever it looks like.
_VLLM_OPTION = re.compile(r"api[-_]k(ey?)?|hf[-_]t(o(k(en?)?)?)?")


def _by_name(name: str, value: str) -> bool:
    words = _OTHER_MEANING.sub("-", " ".join(_WORD.findall(name)).upper().replace("API KEYS", "KEY")).split()
    if _SWITCH.fullmatch(value) or not any(map(_SECRET_WORD.fullmatch, words)) or _ABOUT.fullmatch(words[-1]):
        return False
    if words[-1] == "CREDENTIALS" or not _SECRET_WORD.fullmatch(words[-1]):
        return not _NUMBER_OR_PATH.fullmatch(value)  # Such as --long-prefill-token-threshold 2048.
    return True


def hide(text: str) -> str:
    """Any text, such as a log, without the secrets that can be told from the text alone."""

    def parameter(found: re.Match[str]) -> str:
        secret = _SIGNATURE.fullmatch(found[1]) or _by_name(found[1], found[2])
        return f"{found[1]}={HIDDEN}" if secret else found[0]

    return _SHAPE.sub(HIDDEN, _QUERY.sub(parameter, _LOGIN.sub("", text)))


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    text = re.sub(r"\w+://\S*", "", text)  # In token-service:80, the name is a host's.
    return (found.group(1, 2) for pattern in (_PAIR, _OPTION) for found in pattern.finditer(text))  # type: ignore[misc]


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, a label or an option with this value is a secret, or holds one."""
    return hide(value) != value or any(
        _by_name(*pair) or bool(_VLLM_OPTION.fullmatch(pair[0].lstrip("-")) and pair[1])
        for pair in ((name, value), *_pairs(value))
    )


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
    values = {value for name, value in (*environ.items(), *_options(words)) if is_secret(name, value)}
    return sorted((value for value in values if len(value) >= UNMISTAKABLE), key=len, reverse=True)


def refusal(what: str, fix: str) -> ToolError:
    """`what` names the place, and never holds the value."""
    return ToolError(
        f"{what} holds credentials, which anyone who pulls the image could read",
        fix,
        code="credentials-in-argument",
    )
