"""Reads a uv command line: what it does, and to which environment.

Only uv knows all its options, their aliases and its configuration files, so uv is asked for both answers.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vllm_tools.image.install.guard import Target
from vllm_tools.spec.errors import ToolError

# The value of any of these could be taken for a package to install.
_VALUES = """--cache-dir --directory --project -P --upgrade-package --reinstall-package --refresh-package
    --no-binary --only-binary --no-build-isolation-package --no-editable-package --no-sources-package --extra
    --group -f --find-links -b --build-constraint --build-constraints --override --overrides -i -C -e --editable
    -t --target --prefix""".split()  # noqa: SIM905
_SYNCING = ("add", "check", "remove", "run", "sync", "version", "workspace metadata")
_SYNCS_NOTHING = re.compile(
    r"^    (no_sync: true|no_project: true|sync: None|value: None,\s+bump: \[\]),", re.MULTILINE
)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on", "y", "t")


def next_uv(target: Target) -> str:
    """The uv that would run without the guard, which may be one that the user has installed."""
    guard = (target.root / "opt/vllm-images/bin").resolve()
    folders = [folder for folder in os.get_exec_path() if Path(folder).resolve() != guard]
    return shutil.which("uv", path=os.pathsep.join(folders)) or image_uv(target)


def image_uv(target: Target) -> str:
    return str(target.root / "usr/local/bin/uv")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add = parser.add_argument
    add("-r", "--requirement", "--requirements", dest="files", action="append", default=[])
    add("-c", "--constraint", "--constraints", dest="constraints", action="append", default=[])
    add("--exclude", "--excludes", dest="excludes", action="append", default=[])
    add("-p", "--python", default=os.environ.get("UV_PYTHON"))
    for option in _VALUES:
        add(option, dest=option.lstrip("-").replace("-", "_") + "_value")
    add("--system", action=argparse.BooleanOptionalAction, default=is_set("UV_SYSTEM_PYTHON"))
    add("--reinstall", "--force-reinstall", action="store_true")
    add("-U", "--upgrade", action="store_true")
    add("--dry-run", "--check", action="store_true")
    add("-n", "-q", "-v", dest="other_flags", action="store_true")  # They can lead a group, as in -qU.
    return parser


def with_options(arguments: list[str], *more: str) -> list[str]:
    """The arguments, with more options after the user's own."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *more, *arguments[end:]]


def without_quiet(arguments: list[str]) -> list[str]:
    """-q would hide uv's answers. It may stand in a group, as in -Uq."""
    kept = []
    for argument in arguments:
        quiet = re.match(r"-[nqvyU]*q[nqvyU]*", argument)
        if not quiet and argument != "--quiet":
            kept.append(argument)
        elif quiet and (rest := quiet[0].replace("q", "") + argument[quiet.end() :]) != "-":
            kept.append(rest)
    return kept


def unreadable(what: str) -> ToolError:
    return ToolError(
        f"the guard cannot read {what}, so it cannot keep uv away from the protected packages",
        "use the image's own uv, and leave out the options that change what uv prints",
    )


def _ask(uv: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [uv, *arguments],
        env=os.environ | {"NO_COLOR": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def _subcommand(uv: str, arguments: list[str]) -> tuple[str, int]:
    """Its name, and the number of arguments up to its last word. The name is empty if uv finds none.

    uv is shown one more word at a time, because `uv run` would hand a later --help to a program, and run that.
    """
    for end, word in enumerate(arguments, start=1):
        if word.startswith("-") or (answer := _ask(uv, *arguments[:end], "--help")).returncode:
            continue
        if not (usage := re.search(r"^Usage: \S+((?: [a-z][\w-]*)*)(.*)", answer.stdout, re.MULTILINE)):
            raise unreadable(f"the help of {uv}")
        if "<COMMAND>" not in usage[2]:
            return usage[1].strip(), end
    return "", len(arguments)


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    try:
        return _parser().parse_known_args(arguments)
    except argparse.ArgumentError:  # Such as an option with no value. It is uv that says so.
        return _parser().parse_args([]), arguments


def _is_script(path: Path) -> bool:
    """Whether the file declares dependencies of its own."""
    with suppress(OSError):
        return path.suffix == ".py" and b"# /// script" in path.read_bytes()
    return False


class Command:
    def __init__(self, uv: str, arguments: list[str]) -> None:
        self.uv, self.arguments = uv, list(arguments)
        self.name, end = _subcommand(uv, arguments)
        self.options = _parse(arguments)[0]
        self.operands = [word for word in _parse(arguments[end:])[1] if word == "-" or word[:1] != "-"]
        self._end = end

    @property
    def directory(self) -> Path:
        return Path(self.options.directory_value or os.environ.get("UV_WORKING_DIR") or ".")

    def drop(self, unwanted: Callable[[str], object]) -> None:
        self.arguments = [argument for argument in self.arguments if not unwanted(argument)]

    def redirect_system(self, target: Target) -> None:
        """Dockerfiles say --system or /usr/bin/python3 for "the Python that runs vLLM", which is a venv here."""
        python, ours = self.options.python or "", target.venv / "bin/python"
        path = self.directory / python
        is_ours = "/" in python and path.resolve() == ours.resolve()
        if is_system := is_ours and not (path.parent.parent / "pyvenv.cfg").exists():
            named = re.compile(rf"(--python=|-\w*p=?)?{re.escape(python)}")
            found = (named.fullmatch(word) for word in self.arguments)
            self.arguments = [
                f"{match[1] or ''}{ours}" if match else word
                for word, match in zip(self.arguments, found, strict=True)
            ]
            os.environ["UV_PYTHON"] = str(ours)
        if is_system or (self.options.system and "/" not in python):
            self.drop(lambda argument: argument == "--system")
            self.arguments = with_options(self.arguments, "--no-system")
            os.environ.pop("UV_SYSTEM_PYTHON", None)
            os.environ["VIRTUAL_ENV"] = str(target.venv)

    def _settings(self) -> subprocess.CompletedProcess[str] | None:
        """How uv prints its settings for this command. None if the command itself only prints something."""
        words = [*self.arguments[: self._end], "--show-settings", *self.arguments[self._end :]]
        answer = _ask(self.uv, *without_quiet(words))
        asked_twice = "'--show-settings' cannot be used multiple times" in answer.stderr
        return None if asked_twice or re.search("^Usage: ", answer.stdout, re.MULTILINE) else answer

    def changed(self, image: Target) -> Target | None:
        """The guarded environment that this `uv pip` command works on. In doubt, it is vLLM's."""
        if not (answer := self._settings()):
            return None
        if answer.returncode:
            cause = answer.stderr.partition("\nUsage: ")[0].removeprefix("error: ").strip()
            raise ToolError(cause, f"see `uv {self.name} --help`", answer.returncode)
        python, *folders = (_setting(answer.stdout, name) for name in ("python", "target", "prefix"))
        if any(folders):
            return image if any(image.contains(self.directory / each) for each in folders if each) else None
        find = ["find", "--no-project", "--no-config", "--no-cache", f"--directory={self.directory}"]
        found = _ask(image_uv(image), "python", *find, *(["--", python] if python else []))
        target = image if found.returncode else image.at(Path(found.stdout.strip()).parent.parent)
        # From on top, no package of the image can be removed.
        return None if target and target.on_top and self.name == "pip uninstall" else target

    @property
    def projects(self) -> list[Path]:
        """The folders that may hold the project or its workspace, the nearest first."""
        project = self.options.project_value or os.environ.get("UV_PROJECT", "")
        paths = ((self.directory / word).resolve() for word in (project, *self.operands))
        folders = dict.fromkeys(folder for path in paths for folder in (path, *path.parents))
        return [folder for folder in folders if os.path.exists(folder / "pyproject.toml")]

    def project_environments(self) -> list[Path]:
        return [folder / (os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv") for folder in self.projects]

    def replaced(self) -> list[Path]:
        """The folders in which this command may put a new environment in the place of an old one."""
        if self.name != "venv" or not (answer := self._settings()) or answer.returncode:
            return []
        if "allow_existing: true" in answer.stdout:
            return []
        path = _setting(answer.stdout, "path", indent=4)
        return [self.directory / path] if path else self.project_environments() or [self.directory / ".venv"]

    def synced(self, image: Target) -> Target | None:
        """The guarded environment that this command would make match a project or a script."""
        if self.name not in _SYNCING or not (answer := self._settings()):
            return None
        settings = answer.stdout
        folders = self.project_environments()
        active = "active: Prefer" in settings or (
            "--active" in self.arguments and "active: Warn" not in settings
        )
        if active and (folder := os.environ.get("VIRTUAL_ENV")):
            if "--script" in self.arguments or any(
                _is_script(self.directory / word) for word in self.operands
            ):
                return image.at(folder)
            folders = [Path(folder)] if folders else []
        return None if _SYNCS_NOTHING.search(settings) else next(filter(None, map(image.at, folders)), None)


def _setting(settings: str, name: str, indent: int = 8) -> str | None:
    """An optional string of a command, which uv prints as Rust does: None, or Some(Target("a"))."""
    if found := re.search(rf'^ {{{indent}}}{name}: (?:None|(?:\w+\(\s+)+(".*")),$', settings, re.MULTILINE):
        with suppress(ValueError):
            return json.loads(found[1] or "null")  # type: ignore[no-any-return]
    raise unreadable(f"uv's setting `{name}`")
