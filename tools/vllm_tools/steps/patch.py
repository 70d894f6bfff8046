"""Writes the source to use into /out/tree, and the parts of it that other steps see on their own.

/out/native is for the compiler, /out/image for the last layer, and /out/changes.json lists the changed Python files.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_tools.common.wheel import external, tree
from vllm_tools.common.wheel.checkout import CHOSEN, Checkout
from vllm_tools.common.wheel.requirements import check_lock_meets, source_requirements
from vllm_tools.spec import errors
from vllm_tools.spec.wheels import sha256
from vllm_tools.steps import OUT, read_slice

RELEASE = Path("/release")
SOURCE = Path("/source")
PATCHES = Path("/patches")
COMPILED = (*tree.NATIVE, "rust")
OWN_WHEEL = (
    "build a wheel from a checkout with your changes (`uv build --wheel`), and pass it in --wheelhouse DIR"
)


def _own_files() -> list[str]:
    tree.check_is_vllm(SOURCE)
    names = list(tree.files_under(SOURCE))
    if CHOSEN in names:
        return [name for name in names if name != CHOSEN]
    checkout = Checkout(SOURCE, keep=tree.files_under(RELEASE))
    return [name for name in names if not checkout.leaves_out(name)]


def _apply(patches: list[Path], work: Path) -> list[str]:
    """Returns the files for a compiler that the patches have changed, added or removed."""

    def hashes() -> set[tuple[str, str]]:
        names = tree.files_under(work, (*COMPILED, "setup.py") if patches else ())
        return {(name, sha256(work / name)) for name in names}

    before = hashes()
    for patch in patches:
        tree.apply_patch(patch, work)
    return sorted({name for name, _ in before ^ hashes()})


def _not_compiled(names: list[str], reason: str, fix: str) -> errors.ToolError:
    cause = f"your changes to {tree.listed(names)} would not be compiled: {reason}"
    return errors.ToolError(cause, fix, code="not-compiled")


def _check_compiled(plan: Mapping[str, Any], work: Path, patched: list[str]) -> None:
    """Refuse any change to C++ or Rust that would not reach the image."""
    device = plan["device"]
    differing = tree.changed_files(RELEASE, work, COMPILED if (work / "rust").is_dir() else tree.NATIVE)
    changed, patched = (
        [name for name in names if not name.endswith(".md")] for names in (differing, patched)
    )
    rust = sorted({name for name in (*changed, *patched) if name.startswith("rust/")})
    if "setup.py" in patched:
        fix = f"take that file out of the patch, or {OWN_WHEEL}"
        raise _not_compiled(["setup.py"], "the build does not run it", fix)
    if plan["origin"] == "wheelhouse":
        # The wheel is taken to be built from the source, but no patch can reach it.
        if lost := [name for name in patched if name in rust or tree.affects_kernels(name, device)]:
            fix = "build the wheel with these changes, and take them out of the patch"
            raise _not_compiled(lost, "the binaries of your vLLM wheel are used as they are", fix)
        return
    if rust:
        fix = f"leave rust/ as it is in the release (`git restore --source=TAG rust`), or {OWN_WHEEL}"
        raise _not_compiled(rust, "vllm-rs is taken from the release", fix)
    if device == "cuda":
        external.refuse_changes(RELEASE, work)
    changed, patched = (
        [name for name in names if tree.affects_kernels(name, device)] for names in (changed, patched)
    )
    if changed and plan["kernels"] == "prebuilt":
        raise errors.ToolError(
            f"the prebuilt kernels cannot take your changes to {tree.listed(changed)}",
            {"cpu": "set KERNELS=compiled", "cuda": "set KERNELS=changed, and GPU to the architecture"}[
                device
            ],
            code="kernels-changed",
        )
    if not changed and (new := [name for name in patched if not (RELEASE / name).exists()]):
        fix = (
            "name the new files in a CMake file or include them from a source, or take them out of the patch"
        )
        raise _not_compiled(new, "none of the release's files refers to them", fix)


def main() -> None:
    plan = read_slice()
    work = OUT / "tree"
    own_source = any(SOURCE.iterdir())
    patches = sorted(path for path in PATCHES.iterdir() if path.is_file() and not path.name.startswith("."))
    if own_source:
        tree.copy_files(SOURCE, work, _own_files())
    else:
        tree.copy_source(RELEASE, work)
    patched = _apply(patches, work)
    tree.copy_source(work, OUT / "native", tree.NATIVE)
    (OUT / "image/examples").mkdir(parents=True)
    tree.copy_source(work, OUT / "image", ["examples"])
    applied = [{"name": patch.name, "sha256": sha256(patch)} for patch in patches]
    (OUT / "image/patches.json").write_text(json.dumps(applied))

    changes = None
    if own_source or patches:
        check_lock_meets(source_requirements(work, plan["device"]), plan)
        _check_compiled(plan, work, patched)
        names = {*tree.files_under(RELEASE, ["vllm"]), *tree.files_under(work, ["vllm"])} - {
            "vllm/_version.py"
        }
        changes = sorted(name for name in names if not tree.same_text(RELEASE / name, work / name))
    (OUT / "changes.json").write_text(json.dumps(changes))
