"""Copies what vLLM's build reads of the `cutlass` context."""

import shutil
from pathlib import Path

from vllm_tools.common.kernels.cuda.cutlass import PARTS, VERSION_HEADER, version
from vllm_tools.spec import errors


def install(context: Path, target: Path) -> None:
    missing = [name for name in (VERSION_HEADER, *PARTS) if not (context / name).exists()]
    if missing or not version(context):
        raise errors.ToolError(
            f"the CUTLASS folder has no {missing[0] if missing else f'version in {VERSION_HEADER}'}",
            "name the top folder of a whole CUTLASS checkout or source archive",
            code="bad-cutlass",
        )
    for name in PARTS:
        shutil.copytree(context / name, target / name)
    # The checkout's umask may have closed the files to other users.
    for path in target.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
