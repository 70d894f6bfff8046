"""vLLM's external CUDA projects, such as FlashAttention and DeepGEMM. They are on GitHub, and are not compiled."""

import re
from pathlib import Path

from vllm_tools.common.wheel import tree
from vllm_tools.spec.errors import ToolError

FOLDER = "cmake/external_projects"
# A file of vLLM's own tree. A project's files come after a variable that names its clone.
_OWN_FILE = re.compile(r'(?:^|[\s"(]|\$\{CMAKE_(?:CURRENT_)?SOURCE_DIR\}/)((?:csrc|tools)/[\w./-]+\.\w+)')
_BUILD_A_WHEEL = (
    "build a wheel where GitHub can be reached (`uv build --wheel` in your checkout), "
    "put it in a folder, and pass --wheelhouse DIR"
)


def changed(before: Path, source: Path) -> list[str]:
    """Changed pins, and changed files of vLLM that are built as part of an external project."""
    pins = {*tree.files_under(before, [FOLDER]), *tree.files_under(source, [FOLDER])}
    text = "\n".join((before / name).read_text() for name in tree.files_under(before, [FOLDER]))
    parts = {name for name in _OWN_FILE.findall(re.sub("#.*", "", text)) if (before / name).is_file()}
    return sorted(name for name in pins | parts if not tree.same_text(before / name, source / name))


def refuse_changes(before: Path, source: Path, fix: str = _BUILD_A_WHEEL) -> None:
    if names := changed(before, source):
        raise ToolError(
            f"your changes to {tree.listed(names)} belong to an external project, which is not compiled here",
            fix,
            code="external-project-changed",
        )
