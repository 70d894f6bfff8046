"""The build step that compiles /source's CUDA extensions into /out: those that differ from the release, or all."""

import os
import shutil
import zipfile
from pathlib import Path

from vllm_tools.common.kernels import record
from vllm_tools.common.kernels.cmake import STEP_BUILD
from vllm_tools.common.kernels.cuda import cutlass
from vllm_tools.common.kernels.cuda.project import SITE, build_extensions, cutlass_for, project
from vllm_tools.common.kernels.cuda.touched import touched
from vllm_tools.spec import errors
from vllm_tools.spec.gpus import gpu_named
from vllm_tools.steps import OUT, read_slice

DOWNLOAD = Path("/download/wheel/files")
RELEASE = Path("/download/release/tree")
SOURCE = Path("/source")


def _unpack_headers() -> None:
    """They go where the finished image has them."""
    with zipfile.ZipFile(next(DOWNLOAD.glob("*.whl"))) as wheel:
        names = [name for name in wheel.namelist() if name.startswith("vllm/third_party/")]
        wheel.extractall(SITE, [name for name in names if "/include/" in name])


def _check_cutlass(root: Path) -> None:
    wanted = cutlass.pinned(SOURCE)
    if root != cutlass.OWN and wanted not in (cutlass.pinned(RELEASE), cutlass.version(root)):
        raise errors.ToolError(
            f"your changes ask for CUTLASS {wanted}, and the locked wheels have {cutlass.version(root)}",
            f"pass a checkout of CUTLASS {wanted} with --cutlass DIR",
            code="bad-cutlass",
        )


def main() -> None:
    plan = read_slice()
    gpus = [gpu_named(name) for name in plan["gpus"]]
    os.environ["CCACHE_DIR"] = "/ccache"
    _unpack_headers()
    headers = cutlass_for(SOURCE)[0]
    _check_cutlass(headers)
    cmake = project(SOURCE, STEP_BUILD, gpus)
    cmake.configure()
    extensions, unused = touched(cmake, RELEASE, gpus)
    other_cutlass = headers == cutlass.OWN or cutlass.pinned(SOURCE) != cutlass.pinned(RELEASE)
    if plan["kernels"] == "compiled" or other_cutlass:
        extensions = cmake.extensions()
    print(f"Compiling for {', '.join(plan['gpus'])}: {', '.join(extensions) or 'nothing'}.", flush=True)
    (OUT / "vllm").mkdir(parents=True)
    gpu_code = False
    if extensions:
        build_extensions(cmake, extensions, OUT)
        gpu_code = any(unit.file.suffix == ".cu" for unit in cmake.units(extensions))
    # Another GPU may run a changed file that was not compiled for these, and would get the release's code.
    only_for = plan["gpus"] if gpu_code or unused else []
    compiled = record.Compiled(extensions, only_for, cutlass.version(headers), cutlass.pinned(SOURCE), unused)
    (OUT / record.FILE).write_text(compiled.text())
    shutil.rmtree(STEP_BUILD)
    shutil.rmtree(SITE / "vllm", ignore_errors=True)
