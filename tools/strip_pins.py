#!/usr/bin/env python3
# /// script
# requires-python = ">=3.11"
# dependencies = ["packaging>=24.2"]
# ///
"""Remove entries from a requirements file, so that installing it cannot replace a wheel you want to keep.

Every other byte of the file stays as it is.

Exit status: 0 done; 1 --check found something to drop, or a --drop rule names a package that the files
never mention; 2 unreadable or ambiguous input. On 1 and 2 nothing is written.
"""

# Start-up is most of a run, so rarely needed modules are imported where they are used.
import argparse
import codecs
import fnmatch
import getopt
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 50
STDIN = Path("/dev/stdin")
ARCH_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
ARCHES = ("x86_64", "aarch64", "armv7l", "i686", "loongarch64", "ppc64le", "riscv64", "s390x")

# The options that pip or uv allow in a file, in getopt's notation.
SHORT_OPTIONS = "C:c:e:f:i:r:"
LONG_OPTIONS = [
    *("all-releases=", "config-settings=", "constraint=", "editable=", "extra-index-url=", "find-links="),
    *("global-option=", "hash=", "index-url=", "install-option=", "no-binary=", "no-index"),
    *("no-require-hashes", "only-binary=", "only-final=", "pre", "prefer-binary", "pypi-url="),
    *("require-hashes", "requirement=", "trusted-host=", "use-feature="),
]
INCLUDE_OPTIONS = {"-r", "--requirement", "-c", "--constraint"}

CODING_HEADER = re.compile(rb"(?:.*\n)??#.*?coding[:=][ \t]*([-\w.]+)")
PHYSICAL_LINE = re.compile(r"(?!\Z)([^\r\n]*)(?:\r\n?|\n|\Z)")
HASH_LINES = re.compile(r"(?:( +--hash=sha256:[0-9a-f]+ )\\\r?\n)++")
INDENTED_COMMENTS = re.compile(r"(?:[ \t]+#[^\r\n]*(?:\r\n?|\n|\Z))*")
COMMENT = re.compile(r"(?<!\S)#")
OPTIONS = re.compile(r"(?<!\S)-")
ONLY_HASHES = re.compile(r"(?:--hash=\w+:\w+(?:\s+|$))*+")
PLAIN_PIN = re.compile(r"([a-z0-9]+(?:-[a-z0-9]+)*)==[0-9]+(?:\.[0-9]+)*")
EDITABLE = re.compile(r"(?:-e=?|--editable[=\s])\s*(?=\S)")
NAMED = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[[^]]*\]\s*)?(@\s*\S|[=<>!~;(]|$)", re.ASCII)
ARCHIVE = re.compile(r"\.(?:whl|zip|tar|tgz|tar\.\w+)(?:\[.*\])?$", re.IGNORECASE)
EGG = re.compile(r"[#&]egg=([A-Za-z0-9][\w.-]*)")
VARIABLE = re.compile(r"\$\{\w+\}")
CREDENTIALS = re.compile(r"(:/+)\S*@")
PYLOCK = re.compile(r"^lock-version[ \t]*=[ \t]*[\"']", re.MULTILINE)

LIST_INSTALLED = """
import sys
sys.path[:] = filter(None, sys.path)
import json
from importlib.metadata import distributions
found = [(d.metadata, d.read_text("direct_url.json")) for d in distributions()]
rows = [(m["Name"], m["Version"], url) for m, url in found if m and "Name" in m and "Version" in m]
print("\\n" + json.dumps(rows))
"""


class Refusal(Exception):
    """Why nothing was written, and what to do about it."""

    def __init__(self, cause: str, fix: str, exit_code: int = 2) -> None:
        super().__init__(f"{cause}\nFix: {fix}")
        self.exit_code = exit_code


class Line(NamedTuple):
    """A logical line: continuations joined, comment removed. `start` and `end` are offsets into the text."""

    content: str
    where: str
    start: int
    end: int


class Entry(NamedTuple):
    name: str | None  # normalised; None when only a build or a variable would tell
    variant: bool
    label: str  # never holds a URL, which may carry a secret
    where: str
    start: int
    end: int
    requirement: str = ""  # as written, so never shown
    constraint: bool = False  # a -c line leads to its file


class Installed(NamedTuple):
    version: str
    url: str  # empty if it came from an index
    sha256: str  # empty if the installer recorded none


class Source(NamedTuple):
    data: bytes
    encoding: str
    text: str
    entries: list[Entry]


def say(message: str) -> None:
    print("strip-pins:", CREDENTIALS.sub(r"\1****@", message), file=sys.stderr)


# Reading


def encoding_of(data: bytes) -> str:
    """The format's own rule: a byte-order mark, else a coding header, else UTF-8."""
    marked = json.detect_encoding(data)
    header = CODING_HEADER.match(data) if marked == "utf-8" else None
    return header[1].decode() if header else marked


def read_source(path: Path, origin: str) -> Source:
    try:
        with path.open("rb") as file:
            too_big = os.fstat(file.fileno()).st_size > MAX_BYTES
            data = b"" if too_big else file.read(MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise Refusal(f"{origin}cannot read {path}: {error.strerror}", "check the path.") from None
    if too_big or len(data) > MAX_BYTES:
        raise Refusal(f"{origin}{path} is larger than 64 MiB", "check that it is a requirements file.")
    encoding = encoding_of(data)
    try:
        return Source(data, encoding, data.decode(encoding, "surrogateescape"), [])
    except (LookupError, UnicodeError) as error:
        good = (
            data[: error.start].decode(encoding, "replace") if isinstance(error, UnicodeDecodeError) else ""
        )
        number = good.count("\n") + 1
        raise Refusal(f"{path}:{number}: cannot be decoded: {error}", "save it as UTF-8.") from None


def logical_lines(text: str, path: Path) -> Iterator[Line]:
    parts: list[str] = []
    where, start, position, number = "", 0, 0, 0
    while physical := PHYSICAL_LINE.match(text, position):
        line, position, number = physical[1], physical.end(), number + 1
        if not line.isprintable():
            check_characters(line, f"{path}:{number}")
        if not parts:
            where, start = f"{path}:{number}", physical.start()
        if "#" in line and (comment := COMMENT.search(line)):
            continues = False
            if line.endswith("\\") and line[: comment.start()].strip():
                raise Refusal(
                    f"{path}:{number}: a backslash follows a comment: "
                    "pip takes the next line as part of the comment, uv does not",
                    "remove the backslash or the comment.",
                )
            line = line[: comment.start()]
        else:
            continues = line.endswith("\\")
            line = line.rstrip("\\")
        parts.append(f" {line}" if line.startswith("--") else line)
        # Hash lines are nearly all of a lock. Take a run of them in one step; its last stands for all.
        if continues and (hashes := HASH_LINES.match(text, position)):
            parts.append(hashes[1])
            position, number = hashes.end(), number + hashes[0].count("\n")
        if not continues or position == len(text):
            if content := "".join(parts).strip():
                yield Line(content, where, start, position)
            parts = []


def check_characters(line: str, where: str) -> None:
    if "\0" in line:
        raise Refusal(f"{where}: holds a NUL byte, so it is not text", "save the file as UTF-8.")
    if any(rest.strip()[:1] not in ("", "#") for rest in line.strip().splitlines()[1:]):
        raise Refusal(
            f"{where}: holds a form feed or a Unicode separator: pip starts a new line there, uv does not",
            "replace it with an ordinary line end.",
        )


def split_line(line: Line) -> tuple[str, bool, str | None]:
    """A line's requirement (empty on an option line), whether it is editable, and the file it includes."""
    editable = EDITABLE.match(line.content)
    content = line.content[editable.end() :] if editable else line.content
    first = OPTIONS.search(content)
    requirement, rest = (
        (content[: first.start()].strip(), content[first.start() :]) if first else (content, "")
    )
    if requirement and ONLY_HASHES.fullmatch(rest):
        return requirement, bool(editable), None
    try:
        options, stray = getopt.getopt(shlex.split(rest), SHORT_OPTIONS, LONG_OPTIONS)
    except (ValueError, getopt.GetoptError) as error:
        raise Refusal(f"{line.where}: {error}", "correct the line's options.") from None
    if stray:
        raise Refusal(
            f"{line.where}: text follows the options: pip ignores it, uv does not",
            "remove the backslash that ends the entry's last line, or quote a value that has spaces.",
        )
    given = {option for option, _ in options}
    if "--hash" in given and not requirement:
        raise Refusal(
            f"{line.where}: --hash belongs to no requirement: pip ignores it, uv refuses it",
            "end the line before it with a backslash, with no comment in between.",
        )
    if not given & (INCLUDE_OPTIONS | {"-e", "--editable"}):
        return requirement, bool(editable), None
    if requirement or len(options) > 1 or not given <= INCLUDE_OPTIONS:
        raise Refusal(
            f"{line.where}: -r, -c or -e is not alone on its line, which pip and uv read differently",
            "give it a line of its own, with no backslash before it.",
        )
    return "", False, options[0][1]


def without_marker(requirement: str) -> str:
    is_url = re.match(r"[\w+.-]+://", requirement)
    return re.split(r";\s" if is_url else ";", requirement)[0].strip()


def location_of(requirement: str) -> str:
    """The URL or path of a requirement that has one, without the name, extras and marker."""
    requirement = requirement.strip("\"'")
    if (named := NAMED.match(requirement)) and named[2].startswith("@"):
        requirement = requirement[named.end() - 1 :]
    return re.sub(r"\[[^]]*\]$", "", without_marker(requirement))


def filename_in(location: str) -> str:
    return unquote(re.split(r"[/\\]", re.split(r"[?#]", location)[0])[-1])


def wheel_version(entry: Entry) -> Version | None:
    """The version in the file name, if the entry gives a wheel by path or URL."""
    with suppress(ValueError):
        return parse_wheel_filename(filename_in(location_of(entry.requirement)))[1]
    return None


def name_in_location(location: str) -> str | None:
    """The name that a URL or path gives away by its archive's file name or by `#egg=`."""
    filename = re.sub(r"\[.*\]$", "", filename_in(location))
    with suppress(ValueError):
        return parse_wheel_filename(filename)[0]
    if egg := EGG.search(location):
        return canonicalize_name(egg[1])
    with suppress(ValueError):
        return parse_sdist_filename(filename)[0]
    return None


def identify(requirement: str, editable: bool, where: str) -> tuple[str | None, bool, str]:
    """A requirement's name, whether it is a variant, and how to call it in the report."""
    if editable:
        requirement = requirement.strip("\"'")
    elif pin := PLAIN_PIN.fullmatch(requirement):  # most entries of a lock, and already in normal form
        return pin[1], False, requirement
    named = NAMED.match(requirement)
    name = canonicalize_name(named[1]) if named else None
    if named and named[2].startswith("@"):
        return name, True, f"{name} (a URL or path)"
    head = without_marker(requirement)
    is_path = head.startswith(".") or re.match(r"[^=<>]*(?:/|\\\S)", head)
    if editable or is_path or ARCHIVE.search(head):
        located = name_in_location(head)
        return located, True, f"{located} ({'editable' if editable else 'a URL or path'})"
    if VARIABLE.search(requirement):
        return name, "+" in head, f"{name} (with a variable)"
    try:
        parsed = Requirement(requirement.removesuffix(";"))
    except InvalidRequirement as error:
        reason = str(error).splitlines()[0]  # the other lines repeat the input
        raise Refusal(f"{where}: not a requirement: {reason}", "correct it or comment it out.") from None
    except RecursionError:
        raise Refusal(f"{where}: its marker is nested too deeply", "simplify it.") from None
    local = any("+" in clause.version and clause.operator != "!=" for clause in parsed.specifier)
    return canonicalize_name(parsed.name), local, f"{parsed.name}{parsed.specifier}"


def included_path(target: str, including: Path, where: str) -> Path:
    if VARIABLE.search(target) or re.match(r"https?:", target, re.IGNORECASE):
        raise Refusal(
            f"{where}: cannot follow an include that is a URL or has a variable", "name a local file."
        )
    if "#" in target:
        raise Refusal(
            f"{where}: pip takes the # as part of the file's name, uv as a comment",
            "put a space before the #, or rename the file.",
        )
    if target.lower().startswith("file:/"):
        target = unquote(urlsplit(target).path)
    folder = Path() if including == STDIN else including.parent
    return Path(os.path.normpath(folder / target))


def read_all(top: Path) -> dict[Path, Source]:
    """`top` and all that it includes, each once, by real path. `top` comes first."""
    sources: dict[Path, Source] = {}
    visited: set[tuple[Path, Path]] = set()

    def visit(path: Path, chain: tuple[Path, ...], origin: str, constraint: bool) -> None:
        real = real_path(path)
        if real in chain:
            raise Refusal(f"{origin}including {path} makes a cycle", "remove this line.")
        if len(chain) > MAX_DEPTH:
            raise Refusal(f"{origin}includes are nested deeper than {MAX_DEPTH}", "flatten them.")
        # A file linked into two folders includes different files from each.
        if (key := (real, real_path(path.parent))) in visited:
            return
        visited.add(key)
        source = read_source(path, origin)
        if "lock-version" in source.text and PYLOCK.search(source.text):
            raise Refusal(
                f"{origin}{path} is in the pylock.toml format (PEP 751), and only requirements files can be edited",
                "export one from the project, as with `uv export --format requirements.txt -o requirements.txt`.",
            )
        sources.setdefault(real, source)
        for line in logical_lines(source.text, path):
            requirement, editable, target = split_line(line)
            if target is not None:
                limits = constraint or line.content.startswith(("-c", "--c"))
                visit(included_path(target, path, line.where), (*chain, real), f"{line.where}: ", limits)
            elif requirement:
                comments = INDENTED_COMMENTS.match(source.text, line.end)
                end = comments.end() if comments else line.end
                identity = identify(requirement, editable, line.where)
                source.entries.append(Entry(*identity, line.where, line.start, end, requirement, constraint))

    visit(top, (), "", False)
    return sources


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a symlink loop before Python 3.13


# Rules


def active_names(rules: Sequence[str], arch: str) -> set[str]:
    names: set[str] = set()
    for text in rules:
        pattern, semicolon, marker = text.partition(";")
        fix = "give a name with an optional marker, such as 'triton; platform_machine == \"x86_64\"'."
        try:
            rule = Requirement(pattern.replace("*", "x") + semicolon + marker)
            active = rule.marker is None or rule.marker.evaluate({"platform_machine": arch})
        except (ValueError, KeyError) as error:
            raise Refusal(f"--drop {text!r}: {str(error).splitlines()[0]}", fix) from None
        if rule.specifier or rule.extras or rule.url:
            raise Refusal(f"--drop {rule.name}: a rule takes no version, extra or URL", fix)
        if active:
            names.add(canonicalize_name(pattern.strip()))
        else:
            say(f"rule for {pattern.strip()} is off: its marker is false here ({arch})")
    return names


def installed_wheels(python: str) -> dict[str, Installed]:
    """The installed packages that have a local version or came from a direct URL."""
    import subprocess

    try:
        done = subprocess.run(
            [python, "-c", LIST_INSTALLED], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
        listed = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it did not answer as Python does"
        raise Refusal(
            f"cannot list the packages of {python}: {reason}", "give --python an interpreter, 3.8 or newer."
        ) from None
    # Of two copies, the one earlier on sys.path is the one in use.
    in_use = {str(canonicalize_name(name)): (version, origin) for name, version, origin in reversed(listed)}
    variants = {
        name: Installed(version, *direct_url(origin))
        for name, (version, origin) in in_use.items()
        if "+" in version or origin is not None
    }
    say(f"variants installed in {python}: {', '.join(sorted(variants)) or 'none'}")
    return variants


def direct_url(text: str | None) -> tuple[str, str]:
    """The URL and the SHA-256 in a direct_url.json. Each is empty if it is not there."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        origin = json.loads(text or "")
        return origin["url"], origin.get("archive_info", {}).get("hashes", {}).get("sha256", "")
    return "", ""


def is_installed(entry: Entry, installed: Installed) -> bool:
    """Whether the entry is known to ask for the installed wheel. Installing any other would replace it."""
    location = location_of(entry.requirement)
    digest = re.search(r"[#&]sha256=(\w+)", location)
    if digest and installed.sha256:
        return digest[1].lower() == installed.sha256.lower()
    # A local version names one build wherever the file lies. A public version can be anybody's build.
    with suppress(ValueError):
        version = Version(installed.version)
        if named := wheel_version(entry):
            if named != version or named.local:
                return named == version
        elif pinned := Requirement(location).specifier:
            return pinned.contains(version, prereleases=True)
    return bool(installed.url) and comparable(location) == comparable(installed.url)


def comparable(location: str) -> str:
    """One spelling for each URL or path. As in pip, a relative path starts at the working directory."""
    location = location.partition("#")[0]
    if location.lower().startswith("file:"):
        return os.path.realpath(unquote(urlsplit(location).path))
    return unquote(CREDENTIALS.sub(r"\1", location)) if "://" in location else os.path.realpath(location)


def require_mentioned(names: set[str], mentioned: set[str], top: Path) -> None:
    if missing := sorted(names - mentioned):
        from difflib import get_close_matches

        close = [match for name in missing for match in get_close_matches(name, mentioned, 1)]
        hint = f" (closest: {', '.join(close)})" if close else ""
        raise Refusal(
            f"{top} never mentions {', '.join(missing)}{hint}", "correct the rule, or pass --missing-ok.", 1
        )


def select(
    source: Source, names: set[str], include_variants: bool, installed: Mapping[str, Installed] | None = None
) -> list[Entry]:
    chosen = []
    for entry in source.entries:
        droppable = include_variants or not entry.variant
        wheel = (installed or {}).get(entry.name or "")
        if entry.name in names and (droppable or (wheel and not is_installed(entry, wheel))):
            chosen.append(entry)
        elif entry.name in names:
            note = ""
            if wheel:
                note = ", which is the installed one"
            elif (version := wheel_version(entry)) and not version.local:
                note = (
                    ", but its wheel's name has no local version such as +cpu, so it may be the generic wheel"
                )
            say(f"{entry.where}: kept the variant {entry.label}{note}; --include-variants drops it")
        elif entry.name is None and droppable:
            say(f"{entry.where}: kept an entry whose name cannot be read from the line")
    return chosen


# Writing


def without(source: Source, entries: list[Entry]) -> bytes:
    """Cut the original bytes. The text is encoded only to find the offsets, so byte order and BOM stay."""
    encode = codecs.getincrementalencoder(source.encoding)("surrogateescape").encode
    kept = []
    position = offset = 0
    for entry in entries:
        start = offset + len(encode(source.text[position : entry.start]))
        kept.append(source.data[offset:start])
        position, offset = entry.end, start + len(encode(source.text[entry.start : entry.end]))
    result = b"".join([*kept, source.data[offset:]])
    if CODING_HEADER.match(result) and encoding_of(result) != source.encoding:
        raise Refusal(
            f"{entries[0].where}: without this entry a later comment becomes the file's coding header",
            "reword the comment that has 'coding:' or 'coding=' in it.",
        )
    return result


def write_files(results: dict[Path, bytes]) -> None:
    """Write every file beside its target before renaming any, so that a full disk changes nothing."""
    staged: dict[Path, Path] = {}
    try:
        for path, data in results.items():
            if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
                path.write_bytes(data)
                continue
            path = real_path(path)
            temporary = path.with_name(f".strip-pins-{os.urandom(8).hex()}")
            with temporary.open("xb") as file:
                staged[path] = temporary
                with suppress(FileNotFoundError):
                    copy_permissions(path.stat(), temporary)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in staged.items():
            temporary.replace(path)
    except OSError as error:
        raise Refusal(
            f"cannot write {path}: {error.strerror}",
            "check that its folder exists, is writable and has room.",
        ) from None
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def copy_permissions(old: os.stat_result, new: Path) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # only root may give a file away
            os.chown(new, old.st_uid, old.st_gid)
    new.chmod(old.st_mode & 0o7777)


def write_stdout(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again at exit
        raise Refusal(f"cannot write to stdout: {error.strerror}", "use -o FILE.") from None


# The command


def architecture(name: str) -> str:
    return ARCH_ALIASES.get(name.lower(), name.lower())


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="strip-pins", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="a requirements file; its -r and -c files are followed")
    add(
        "--drop",
        metavar="RULE",
        action="append",
        default=[],
        help="a name or pattern, with an optional marker",
    )
    add("--keep-installed", action="store_true", help="drop whatever would replace an installed variant")
    add("--python", metavar="PATH", help="the interpreter for --keep-installed (default: this one)")
    add("--arch", metavar="ARCH", type=architecture, choices=ARCHES, help="platform_machine for the rules")
    add("--include-variants", action="store_true", help="also drop local versions, URLs, paths and -e")
    add("--missing-ok", action="store_true", help="allow a rule that matches nothing")
    add = parser.add_mutually_exclusive_group().add_argument
    add("-o", "--output", metavar="OUT", type=Path, help="write here instead of stdout")
    add("--in-place", action="store_true", help="edit FILE and the files it includes")
    add("--check", action="store_true", help="write nothing; exit 1 if there is something to drop")
    arguments = parser.parse_args(argv)
    if arguments.python and not arguments.keep_installed:
        parser.error("--python needs --keep-installed")
    return arguments


def run(arguments: argparse.Namespace) -> int:
    asked = active_names(arguments.drop, arguments.arch or architecture(platform.machine()))
    sources = read_all(arguments.file)
    mentioned = {entry.name for source in sources.values() for entry in source.entries if entry.name}
    asked = {name for rule in asked for name in fnmatch.filter(mentioned, rule) or [rule]}
    installed = installed_wheels(arguments.python or sys.executable) if arguments.keep_installed else {}
    chosen = {
        path: select(source, asked | set(installed), arguments.include_variants, installed)
        for path, source in sources.items()
    }
    dropped = [entry for entries in chosen.values() for entry in entries]
    top, *included = sources

    if not (arguments.check or arguments.in_place):
        if inside := [f"{entry.where}: {entry.label}" for path in included for entry in chosen[path]]:
            raise Refusal(
                f"{', '.join(inside)} would stay, being in an included file",
                "use --in-place, which edits included files too.",
            )
        if arguments.output and real_path(arguments.output) in included:
            raise Refusal(f"{arguments.file} includes {arguments.output}", "give -o another file.")
    if not (arguments.check or arguments.missing_ok):
        require_mentioned(asked, mentioned, arguments.file)

    if arguments.in_place:
        write_files({path: without(sources[path], entries) for path, entries in chosen.items() if entries})
    elif arguments.output:
        write_files({arguments.output: without(sources[top], chosen[top])})
        if included and real_path(arguments.output.parent) != real_path(arguments.file.parent):
            say(f"{arguments.output} is in another folder: its relative -r and -c lines now start there")
    elif not arguments.check:
        write_stdout(without(sources[top], chosen[top]))

    for entry in dropped:
        say(f"{entry.where}: {'would drop' if arguments.check else 'dropped'} {entry.label}")
    if not dropped:
        say("nothing to drop")
    return 1 if arguments.check and dropped else 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return run(parse_arguments(argv))
    except Refusal as refusal:
        say(f"error: {refusal}")
        return refusal.exit_code
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
