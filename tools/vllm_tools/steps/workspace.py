"""Fills /workspace/vllm from the tree at /source: `workspace test|dev`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from vllm_tools.common.bytecode import compile_files
from vllm_tools.common.record import SITE, Record
from vllm_tools.common.wheel import editable_finder, tree
from vllm_tools.steps.commit_release import SOURCE_TREE, VERSION_MODULE, WORKSPACE, git, link_to_source_tree
from vllm_tools.steps.install import precompiled, uv_install, write_lock

SOURCE = Path("/source")
# No vllm/ beside the tests, or they would import it instead of what ships.
FOR_TESTS = ("benchmarks", "examples", "pyproject.toml", "tests")


def _install_test_utils() -> None:
    with tempfile.TemporaryDirectory() as scratch, precompiled():
        uv_install(shutil.copytree(SOURCE / "tests/vllm_test_utils", Path(scratch, "utils")))
    version = next(SITE.glob("vllm_test_utils-*.dist-info")).stem.rpartition("-")[2]
    write_lock("vllm-test-utils", ["# Built from vLLM's source tree.", f"vllm-test-utils=={version}"])


def _make_editable() -> None:
    """Keep in site-packages only what a checkout lacks: the kernels, vendored packages and the version."""
    record = Record(next(SITE.glob("vllm-*.dist-info")))
    for name in list(record.rows):
        if name.startswith("vllm/") and name != VERSION_MODULE and (WORKSPACE / name).is_file():
            record.remove(name)
            for cached in (SITE / name).parent.glob(f"__pycache__/{Path(name).stem}.*.pyc"):
                cached.unlink()
    for folder in sorted((SITE / "vllm").rglob("*"), reverse=True):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    (WORKSPACE / VERSION_MODULE).unlink(missing_ok=True)
    origin = {"url": WORKSPACE.as_uri(), "dir_info": {"editable": True}}
    added = {
        "_vllm_editable.py": Path(editable_finder.__file__).read_text(),
        "_vllm_editable.pth": f"{WORKSPACE}\nimport _vllm_editable; _vllm_editable.install()\n",
        f"{record.dist_info.name}/direct_url.json": json.dumps(origin),
    }
    for name, text in added.items():
        (SITE / name).write_text(text)
        record.update(name)
    record.save()
    compile_files([SITE / "_vllm_editable.py", *(WORKSPACE / "vllm").rglob("*.py")])


def main() -> None:
    editable = sys.argv[1] == "dev"
    tree.copy_source(SOURCE, WORKSPACE, ["."] if editable else FOR_TESTS)
    _install_test_utils()
    if editable:
        _make_editable()
    link_to_source_tree(".git")
    for folder in (WORKSPACE, SOURCE_TREE) if editable else ():
        # So that `git diff` also shows the files that a patch has added.
        git("add", "--intent-to-add", "--ignore-removal", ".", folder=folder)
