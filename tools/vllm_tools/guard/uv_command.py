"""Reads a uv command line: what it does, and to which environment."""

import argparse
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from vllm_tools.guard import Target

_GLOBAL_VALUES = """--allow-insecure-host --cache-dir --cert --color --config-file --directory --project
    --python-preference --trusted-host""".split()  # noqa: SIM905
# The value of any of these could be taken for a package to install.
_OTHER_VALUES = """-P --upgrade-package --reinstall-package --refresh-package --no-binary --only-binary
    --no-build-isolation-package --no-editable-package --no-sources-package --extra --group -f --find-links
    -b --build-constraint --build-constraints --override --overrides -i -C -e --editable""".split()  # noqa: SIM905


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
    add("-t", "--target", "--prefix", dest="folder")
    for option in (*_GLOBAL_VALUES, *_OTHER_VALUES):
        add(option, dest=option.lstrip("-").replace("-", "_") + "_value")
    add("--system", action=argparse.BooleanOptionalAction, default=is_set("UV_SYSTEM_PYTHON"))
    add("--reinstall", "--force-reinstall", action="store_true")
    add("-U", "--upgrade", action="store_true")
    add("-h", "--help", action="store_true")
    add("--dry-run", "--check", action="store_true")
    add("--active", action="store_true")
    add("--no-sync", "--no-project", "--script", action="store_true")
    add("-n", "-q", "-v", dest="other_flags", action="store_true")  # They can lead a group, as in -qU.
    return parser


class Command:
    def __init__(self, arguments: list[str]) -> None:
        self.arguments = list(arguments)
        try:
            self.options, rest = _parser().parse_known_args(arguments)
        except argparse.ArgumentError:  # Such as an option with no value. It is uv that says so.
            self.options, rest = _parser().parse_args([]), arguments
        words = [word for word in rest if word == "-" or not word.startswith("-")]
        length = 2 if words[:1] == ["pip"] else 1
        self.name, self.operands = " ".join(words[:length]), words[length:]

    @property
    def directory(self) -> Path:
        return Path(self.options.directory_value or os.environ.get("UV_WORKING_DIR") or ".")

    def plus(self, *more: str) -> list[str]:
        """The arguments, with more options after the user's own."""
        end = self.arguments.index("--") if "--" in self.arguments else len(self.arguments)
        return [*self.arguments[:end], *more, *self.arguments[end:]]

    def drop(self, unwanted: Callable[[str], object]) -> None:
        self.arguments = [argument for argument in self.arguments if not unwanted(argument)]

    def redirect_system(self, target: Target) -> None:
        """Dockerfiles say --system for "the Python that runs vLLM", which here is a virtual environment."""
        if self.options.system and "/" not in (self.options.python or ""):
            self.drop(lambda argument: argument == "--system")
            self.arguments = self.plus("--no-system")
            os.environ.pop("UV_SYSTEM_PYTHON", None)
            os.environ["VIRTUAL_ENV"] = str(target.venv)

    def is_for(self, target: Target) -> bool:
        """Whether this `uv pip` command works on vLLM's environment."""
        if self.options.folder:
            return target.contains(self.directory / self.options.folder)
        find = [
            "python",
            "find",
            "--no-project",
            "--no-config",
            "--no-cache",
            f"--directory={self.directory}",
        ]
        request = ["--", self.options.python] if self.options.python else []
        found = subprocess.run(
            [image_uv(target), *find, *request], capture_output=True, stdin=subprocess.DEVNULL
        )
        return not found.returncode and target.contains(Path(os.fsdecode(found.stdout.strip())).parent)

    def syncs_a_project_into(self, target: Target) -> bool:
        if self.name not in ("sync", "add", "remove", "run") or self.options.no_sync or is_set("UV_NO_SYNC"):
            return False
        start = (self.directory / (self.options.project_value or ".")).resolve()
        if not any((folder / "pyproject.toml").exists() for folder in (start, *start.parents)):
            return False
        chosen = os.environ.get("VIRTUAL_ENV" if self.options.active else "UV_PROJECT_ENVIRONMENT")
        return bool(chosen and target.contains(chosen))
