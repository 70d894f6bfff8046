"""Which files of a user's folder are no part of its source: those that git ignores, and private ones.

The command asks this before it sends a folder to the engine, and the build asks it of a folder that it is given.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from vllm_tools.spec import secrets
from vllm_tools.spec.errors import ToolError

# The command puts this file into a copy that it chose by git's index, which the build cannot see.
CHOSEN = ".vllm-images-chosen"


class Checkout:
    """A repository, a worktree, a folder inside one, or a folder that only has .gitignore files."""

    def __init__(self, root: Path, keep: Iterable[str] = ()) -> None:
        """`keep` names files that belong to the source even if a rule ignores them, as tracked files do."""
        if not shutil.which("git"):
            raise ToolError(
                f"git is needed to tell which files of {root} belong to the source",
                "install git. For an offline folder without it, run `vllm-images fetch` on the folder again",
                code="bad-source",
            )
        self.root = root
        self._kept = {path for name in keep for path in _with_parents(name)}
        self._nested: dict[PurePosixPath, Checkout] = {}

    def _git(self, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        command = ["git", "-c", "core.fsmonitor=false", *arguments]
        return subprocess.run(command, cwd=self.root, capture_output=True)

    def _names(self, *arguments: str) -> set[PurePosixPath]:
        done = self._git(*arguments, "-z")
        if done.returncode:
            raise ToolError(
                f"git cannot list the files of {self.root}: {os.fsdecode(done.stderr).strip()}",
                "repair the repository, or name a copy of the folder without .git",
                code="bad-source",
            )
        return {PurePosixPath(name) for name in os.fsdecode(done.stdout).split("\0") if name}

    @cached_property
    def _in_repository(self) -> bool:
        if (self.root / ".git").exists():
            return self._git("rev-parse", "--show-cdup").stdout == b"\n"
        # A repository around the folder has no say over an unpacked sdist, or over a folder that it ignores.
        return not (self.root / "PKG-INFO").exists() and self._git("check-ignore", ".").returncode == 1

    @cached_property
    def tracked(self) -> set[PurePosixPath]:
        return self._names("ls-files") if self._in_repository else set()

    @cached_property
    def _ignored(self) -> set[PurePosixPath]:
        listing = ("ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
        if self._in_repository:
            return self._names(*listing)
        with tempfile.TemporaryDirectory() as empty:
            self._git("init", "--bare", empty)
            return self._names(f"--git-dir={empty}", "--work-tree=.", *listing)

    def ignores(self, name: str) -> bool:
        path, *folders = _with_parents(name)
        if path in self._kept:
            return False
        # A build tool writes _version.py, and the package imports it.
        if self._ignored.intersection(folders) or (path in self._ignored and path.name != "_version.py"):
            return True
        for folder in folders:
            if (self.root / folder / ".git").exists():  # A submodule has rules of its own.
                nested = self._nested.setdefault(folder, Checkout(self.root / folder))
                return nested.ignores(str(path.relative_to(folder)))
        return False

    def is_private(self, name: str) -> bool:
        path = PurePosixPath(name)
        if any(map(secrets.is_private_name, path.parts)):
            return True
        return (
            path not in self._kept and path not in self.tracked and secrets.is_secret_file(self.root / name)
        )

    def leaves_out(self, name: str) -> bool:
        return self.ignores(name) or self.is_private(name)


def _with_parents(name: str) -> list[PurePosixPath]:
    return [PurePosixPath(name), *PurePosixPath(name).parents[:-1]]
