"""The build step that compiles /source for CPUs into /out, with oneDNN's library and licence beside the extensions."""

import os
import shutil
from pathlib import Path

from vllm_tools.common.kernels.cmake import STEP_BUILD as BUILD
from vllm_tools.common.kernels.cpu import ONEDNN, compile_kernels
from vllm_tools.spec.errors import ToolError
from vllm_tools.steps import OUT, read_slice


def main() -> None:
    plan = read_slice()
    debians = list(ONEDNN.glob("lib/libdnnl.so.*"))
    if plan["workaround"] != (true_value := "yes" if debians else "no"):
        raise ToolError(
            f"ONEDNN_WORKAROUND is {plan['workaround']}, so the image's label would name the wrong oneDNN",
            f"set ONEDNN_WORKAROUND={true_value}",
            code="conflicting-options",
        )
    os.environ["CCACHE_DIR"] = "/ccache"
    compile_kernels(Path("/source"), BUILD, OUT, plan["isa"], "$ORIGIN/libs")
    shutil.rmtree(BUILD)
    libraries = OUT / "vllm/libs"
    libraries.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(ONEDNN / "LICENSE", libraries / "LICENSE.oneDNN")
    for library in debians:
        shutil.copy(library, libraries)
