"""The git repository that holds an image file, as the standard OCI labels name it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from vllm_images import ui
from vllm_images.credentials import redact, split_login
from vllm_images.image_file.model import ImageFile

SOURCE, REVISION = "org.opencontainers.image.source", "org.opencontainers.image.revision"
DIRTY = "-dirty"


def web_address(remote: str) -> str:
    """Without a login or a query. It is empty for a folder, and for whatever might still hold a secret."""
    if scp := re.fullmatch(r"([^/]+@)?([\w.-]{2,}):(?!//)/?(.*)", remote):
        remote = f"ssh://{scp[2]}/{scp[3]}"
    parts = r"(https?|ssh|git|git\+ssh)://([\w.-]+)(:\d+)?(/[\w.~%+/-]*?)(?:\.git)?/?(?:[?#].*)?"
    if not (found := re.fullmatch(parts, split_login(remote)[0])):
        return ""
    scheme, host, port, path = found.groups("")
    address = f"{scheme}://{host}{port}{path}" if scheme.startswith("http") else f"https://{host}{path}"
    return address if redact(address) == address else ""


def _git(folder: Path, *words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *words],
        env=os.environ | {"LC_ALL": "C"},
        capture_output=True,
        text=True,
        errors="replace",
    )


def _inputs(file: ImageFile) -> list[Path]:
    """Every value that may be a path. A package's may end with its extras."""
    values = [value for key, value in file.keys.items() if key not in ("labels", "env")]
    texts = []
    while values:
        if isinstance(value := values.pop(), str):
            texts.append(re.sub(r"\[[^/]*\]$", "", value.strip()))
        elif isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
    paths = (file.path.parent / os.path.expanduser(text) for text in texts if text)
    return [path.resolve() for path in (file.lock, *paths) if os.path.exists(path)]


def _is_committed(file: ImageFile, top: Path) -> bool:
    """An untracked file counts only where the build reads it, so that a report or a key beside it does not."""
    inputs = [str(path) for path in _inputs(file) if path.is_relative_to(top)]
    tracked = _git(file.path.parent, "ls-files", "--", file.path.name)
    changed = _git(top, "status", "--porcelain", "--untracked-files=no")
    untracked = inputs and _git(top, "ls-files", "--others", "--exclude-standard", "--", *inputs).stdout
    return bool(tracked.stdout) and not (changed.returncode or changed.stdout or untracked)


def labels(file: ImageFile) -> dict[str, str]:
    if not shutil.which("git"):
        return {}
    found = _git(file.path.parent, "rev-parse", "--show-toplevel")
    if found.returncode:
        if "not a git repository" not in found.stderr:
            ui.warn(f"the image will not name its repository, because git says: {found.stderr.strip()}")
        return {}
    # A repository that ignores the file, such as one for a home folder's settings, is not the image's source.
    if _git(file.path.parent, "--no-literal-pathspecs", "check-ignore", "--", f"./{file.path.name}").stdout:
        return {}
    top = Path(found.stdout.removesuffix("\n"))
    commit = _git(top, "rev-parse", "--quiet", "--verify", "HEAD").stdout.strip()
    values = {
        SOURCE: web_address(_git(top, "remote", "get-url", "origin").stdout.strip()),
        REVISION: commit and commit + ("" if _is_committed(file, top) else DIRTY),
    }
    return {name: value for name, value in values.items() if value}
