"""Makes the source tree to build from, and says how it differs from the release."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from vllm_tools.spec.errors import ToolError

NATIVE = ("CMakeLists.txt", "cmake", "csrc")
TOP_LEVEL_LITTER = {".deps", ".git", ".venv", "build", "dist", "venv"}
LITTER = ("__pycache__", ".*_cache", "*.egg-info", "*.so", "*.so.*", "*.orig", "*.rej", "vllm-rs")

REDO = "write it again with `git diff --no-color --src-prefix=a/ --dst-prefix=b/ > FILE`"
# Pattern in a patch, cause, fix. `patch` would apply some of these wrongly without a word: it makes a new
# binary file empty, and puts a new file whose path has no prefix one folder too high.
UNFIT_PATCHES = [
    (rb"\A\s*\Z", "it is empty", "write it again with `git diff HEAD > FILE`, after `git add` for new files"),
    (rb"^\x1b\[[\d;]*m(diff|---) ", "it has a terminal's colour codes", REDO),
    (rb"\A[^\n]*\r[^\n]*\n\Z", "its lines end with a carriage return alone", REDO),
    (rb"^diff --git (.+) \1$", "its paths have no a/ and b/ in front", REDO),
    (
        rb"^(Binary files .+ differ|GIT binary patch)$",
        "it changes a binary file",
        "leave that file out, or build your checkout with --source DIR",
    ),
]


def files_under(root: Path, tops: Iterable[str] = (".",)) -> Iterator[str]:
    """Relative paths of source files: what version control, builds and test runs leave behind is skipped."""

    def is_source(path: Path) -> bool:
        top_level = path.parent == root and path.name in TOP_LEVEL_LITTER
        return not top_level and not any(fnmatch(path.name, pattern) for pattern in LITTER)

    for top in tops:
        if (root / top).is_file():
            yield top
        for folder, folders, names in os.walk(root / top):
            folders[:] = sorted(name for name in folders if is_source(Path(folder, name)))
            paths = (Path(folder, name) for name in sorted(names))
            yield from (
                path.relative_to(root).as_posix() for path in paths if is_source(path) and path.is_file()
            )


def _with_unix_line_ends(content: bytes) -> bytes:
    return content if b"\0" in content else content.replace(b"\r\n", b"\n")


def same_text(one: Path, other: Path) -> bool:
    if not (one.is_file() and other.is_file()):
        return False
    return _with_unix_line_ends(one.read_bytes()) == _with_unix_line_ends(other.read_bytes())


def check_is_vllm(source: Path) -> None:
    if not (source / "vllm/__init__.py").is_file():
        raise ToolError(
            "the source folder has no vllm/__init__.py",
            "name the top folder of a vLLM checkout or unpacked sdist",
            code="bad-source",
        )


def copy_source(source: Path, target: Path, tops: Iterable[str] = (".",)) -> None:
    copy_files(source, target, files_under(source, tops))


def copy_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Modes and line ends are made uniform, so that a checkout made on Windows gives the same image."""
    from_windows = b"\r\n" in (source / "vllm/__init__.py").read_bytes()
    for name in names:
        content = (source / name).read_bytes()
        if from_windows:
            content = _with_unix_line_ends(content)
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(content)
        (target / name).chmod(0o755 if content.startswith(b"#!") else 0o644)


def read_patch(path: Path) -> bytes:
    """PowerShell's `>` writes UTF-16, and other Windows programs add a BOM and CRLF."""
    content = path.read_bytes()
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        try:
            content = content.decode("utf-16").encode()
        except UnicodeError as error:
            raise ToolError(
                f"the patch {path.name} is cut short or damaged: {error}", REDO, code="bad-patch"
            ) from error
    content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return content if content.endswith(b"\n") else content + b"\n"


def _misplaced(content: bytes, tree: Path) -> Iterator[tuple[str, str]]:
    """`patch` puts a new file wherever its path says. Only a change to an existing file shows that the paths fit."""
    fix = f"in the top folder of vLLM's tree, and without --relative, {REDO}"
    headers = re.findall(r'^--- .*\n\+\+\+ "?([^\t\n"]+)', content.decode(errors="replace"), re.MULTILINE)
    paths = [PurePosixPath(path) for path in headers]
    new = [
        path for path in paths if str(path) != "/dev/null" and not tree.joinpath(*path.parts[1:]).is_file()
    ]
    for path in new:
        if path.is_absolute() or ".." in path.parts:
            yield f"{path} lies outside the tree", fix
        elif (tree / path.parent).is_dir():
            yield f"its paths have no a/ and b/ in front: {path}", fix
    if (
        new
        and new == paths
        and not any(len(path.parts) > 2 and (tree / path.parts[1]).is_dir() for path in new)
    ):
        yield f"{new[0]} is in none of the tree's folders", fix


def apply_patch(patch: Path, tree: Path) -> None:
    content = read_patch(patch)
    unfit = [
        (cause, fix) for pattern, cause, fix in UNFIT_PATCHES if re.search(pattern, content, re.MULTILINE)
    ]
    for cause, fix in (*unfit, *_misplaced(content, tree)):
        raise ToolError(f"the patch {patch.name} does not apply: {cause}", fix, code="bad-patch")
    command = [
        "patch",
        "--strip=1",
        "--forward",
        "--batch",
        "--fuzz=0",
        "--no-backup-if-mismatch",
        "--reject-file=-",
    ]
    done = subprocess.run(command, input=content, cwd=tree, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    report = done.stdout.decode(errors="replace")
    if done.returncode or not report:
        details = (
            "; ".join(line for line in report.splitlines()[:8] if line.strip("- |")) or "it changes nothing"
        )
        raise ToolError(
            f"the patch {patch.name} does not apply: {details}",
            "rebase it on the release's tag and run `git diff > FILE` again, or build your checkout with --source DIR",
            code="bad-patch",
        )


def affects_kernels(path: str, device: str) -> bool:
    if path.partition("/")[0] not in NATIVE:
        return False
    not_cuda = path.startswith(("csrc/cpu/", "csrc/rocm/", "cmake/cpu_extension.cmake", "cmake/hipify.py"))
    return {"cpu": not path.endswith((".cu", ".cuh")), "cuda": not not_cuda and not path.endswith(".md")}[
        device
    ]


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def changed_files(release: Path, tree: Path, tops: Iterable[str]) -> list[str]:
    """Files of the release that the tree has changed or removed."""
    return [name for name in files_under(release, tops) if not same_text(release / name, tree / name)]
