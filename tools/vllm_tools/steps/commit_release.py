"""Makes vllm-dev's source tree a git repository, with the release as its one commit.

The tree itself comes in a later layer, so a patch shows in `git diff` and leaves this layer alone.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from vllm_tools.common.wheel import editable_finder, tree
from vllm_tools.steps import STEP, read_slice

RELEASE = STEP / "tree"
WORKSPACE, SOURCE_TREE = Path(editable_finder.WORKSPACE), Path(editable_finder.SOURCE_TREE)
# It stays in site-packages, where a mounted checkout finds it too.
VERSION_MODULE = "vllm/_version.py"
# The same commit in every build.
_AUTHOR = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "vllm-images", "EMAIL": "", "DATE": "1970-01-01T00:00:00Z"}.items()
}


def git(*arguments: str | Path, folder: Path = WORKSPACE) -> None:
    subprocess.run(["git", "-C", folder, *arguments], check=True, env=os.environ | _AUTHOR)


def link_to_source_tree(*left_out: str) -> None:
    """Hard links take no room in the layer that has the files."""
    ignore = shutil.ignore_patterns(*left_out)
    shutil.copytree(WORKSPACE, SOURCE_TREE, True, ignore, copy_function=os.link, dirs_exist_ok=True)


def main() -> None:
    git("init", "--quiet", "--initial-branch=main")
    for folder in (WORKSPACE, SOURCE_TREE):  # Otherwise git refuses every user but root.
        git("config", "--system", "--add", "safe.directory", folder)
    with tempfile.TemporaryDirectory() as scratch:
        tree.copy_source(RELEASE, Path(scratch))
        Path(scratch, VERSION_MODULE).unlink(missing_ok=True)
        git("--work-tree", scratch, "add", "--all", "--force")
        message = f"vLLM {read_slice()['release']}"
        git("--work-tree", scratch, "-c", "gc.auto=0", "commit", "--quiet", "--message", message)
    git("repack", "-adq", "--window=0")
    link_to_source_tree()
