"""Writes the source to use into /out/tree, and the parts of it that other steps see on their own.

/out/native is for the compiler, /out/image for the last layer, and /out/changes.json lists the changed Python files.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_tools import errors
from vllm_tools.build import OUT, read_slice
from vllm_tools.build.index import sha256
from vllm_tools.wheel import external, tree
from vllm_tools.wheel.requirements import check_lock_meets, source_requirements

RELEASE = Path("/release")
SOURCE = Path("/source")
PATCHES = Path("/patches")


def _refuse_native_changes(changed: list[str], device: str) -> None:
    raise errors.ToolError(
        f"the prebuilt kernels cannot take your changes to {tree.listed(changed)}",
        {"cpu": "set KERNELS=compiled", "cuda": "set KERNELS=changed, and GPU to the architecture"}[device],
        code="kernels-changed",
    )


def _check_native(plan: Mapping[str, Any], work: Path, added: list[str]) -> None:
    """Refuse, or say, whatever change to C++ would not reach the image. `added` are the files that patches made."""
    device, own_wheel = plan["device"], plan["origin"] == "wheelhouse"
    if device == "cuda" and not own_wheel:
        external.refuse_changes(RELEASE, work)
    changed, added = (
        [name for name in names if tree.affects_kernels(name, device)]
        for names in (tree.changed_files(RELEASE, work, tree.NATIVE), added)
    )
    if changed and own_wheel:
        print(
            f"note: your vLLM wheel is used as it is, so it must hold the changes to {tree.listed(changed)}"
        )
    elif changed and plan["kernels"] == "prebuilt":
        _refuse_native_changes(changed, device)
    elif added and not changed:
        print(
            f"note: {tree.listed(added)} is new, and is not compiled unless a CMake file or a source names it"
        )


def main() -> None:
    plan = read_slice()
    work = OUT / "tree"
    own_source = any(SOURCE.iterdir())
    patches = sorted(path for path in PATCHES.iterdir() if path.is_file() and not path.name.startswith("."))
    if own_source:
        tree.check_is_vllm(SOURCE)
    tree.copy_source(SOURCE if own_source else RELEASE, work)
    unpatched = set(tree.files_under(work, ["csrc"]))
    for patch in patches:
        tree.apply_patch(patch, work)
    added = [name for name in tree.files_under(work, ["csrc"]) if name not in unpatched]
    tree.copy_source(work, OUT / "native", tree.NATIVE)
    (OUT / "image/examples").mkdir(parents=True)
    tree.copy_source(work, OUT / "image", ["examples"])
    applied = [{"name": patch.name, "sha256": sha256(patch)} for patch in patches]
    (OUT / "image/patches.json").write_text(json.dumps(applied))

    changes = None
    if own_source or patches:
        check_lock_meets(source_requirements(work, plan["device"]), plan)
        _check_native(plan, work, added)
        if tree.changed_files(RELEASE, work, ["rust"]) and plan["origin"] != "wheelhouse":
            print("note: rust/ differs from the release, but vllm-rs is not compiled: it is the release's")
        names = {*tree.files_under(RELEASE, ["vllm"]), *tree.files_under(work, ["vllm"])} - {
            "vllm/_version.py"
        }
        changes = sorted(name for name in names if not tree.same_text(RELEASE / name, work / name))
    (OUT / "changes.json").write_text(json.dumps(changes))


if __name__ == "__main__":
    errors.run(main)
