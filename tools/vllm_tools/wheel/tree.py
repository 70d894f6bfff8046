"""Makes the source tree to build from, and says how it differs from the release."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from vllm_tools.errors import ToolError

NATIVE = ("CMakeLists.txt", "cmake", "csrc")
TOP_LEVEL_LITTER = {".deps", ".git", ".venv", "build", "dist", "venv"}
LITTER = ("__pycache__", ".*_cache", "*.egg-info", "*.so", "*.so.*", "*.orig", "*.rej", "vllm-rs")


def files_under(root: Path, tops: Iterable[str] = (".",)) -> Iterator[str]:
    """Relative paths of source files: what version control, builds and test runs leave behind is passed over."""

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
        )


def copy_source(source: Path, target: Path, tops: Iterable[str] = (".",)) -> None:
    """Modes and line ends are made uniform, so that a checkout made on Windows gives the same image."""
    from_windows = b"\r\n" in (source / "vllm/__init__.py").read_bytes()
    for name in files_under(source, tops):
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
        content = content.decode("utf-16").encode()
    content = content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    return content if content.endswith(b"\n") else content + b"\n"


def apply_patch(patch: Path, tree: Path) -> None:
    command = [
        "patch",
        "--strip=1",
        "--forward",
        "--batch",
        "--fuzz=0",
        "--no-backup-if-mismatch",
        "--reject-file=-",
    ]
    done = subprocess.run(
        command, input=read_patch(patch), cwd=tree, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    report = done.stdout.decode(errors="replace")
    if done.returncode or not report:
        details = "; ".join(line for line in report.splitlines()[:8] if line.strip("- |")) or "it is empty"
        raise ToolError(
            f"the patch {patch.name} does not apply: {details}",
            "rebase it on the release's tag and run `git diff > FILE` again, or build your checkout with --source DIR",
        )


def affects_kernels(path: str, device: str) -> bool:
    if path.partition("/")[0] not in NATIVE:
        return False
    cpu_only = path.startswith("csrc/cpu/") or path == "cmake/cpu_extension.cmake"
    return not path.endswith((".cu", ".cuh")) if device == "cpu" else not cpu_only


def changed_files(release: Path, tree: Path, tops: Iterable[str]) -> list[str]:
    """Files of the release that the tree has changed or removed."""
    return [name for name in files_under(release, tops) if not same_text(release / name, tree / name)]
