"""Finds CUTLASS, which vLLM's build would clone: the user's own copy, or else those that the locked wheels carry."""

import re
import shutil
from pathlib import Path

from vllm_tools.spec.errors import ToolError

OWN = Path("/opt/cutlass")
VERSION_HEADER = "include/cutlass/version.h"
UTILITIES = "tools/util/include"
# All that vLLM's build reads of a checkout.
PARTS = ("include", UTILITIES, "python/cutlass_library", "examples/77_blackwell_fmha", "examples/common")
IN_WHEELS = ("vllm/third_party/fmha_sm100/cutlass", "flashinfer/data/cutlass")
# No wheel has these where a checkout has them. FlashInfer has copies.
_ATTENTION = "flashinfer/data/include/flashinfer/attention/blackwell"
_ELSEWHERE = {
    "python/cutlass_library.py": "flashinfer/jit/gemm/cutlass/cutlass_library.py",
    "examples/common/gather_tensor.hpp": f"{_ATTENTION}/kernel/gather_tensor.hpp",
    "examples/77_blackwell_fmha/common/pow_2.hpp": f"{_ATTENTION}/common/pow_2.hpp",
}


def version(root: Path) -> str:
    header = (root / VERSION_HEADER).read_text(errors="replace")
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) +(\d+)", header))


def pinned(source: Path) -> str:
    """The version that a vLLM tree asks for."""
    text = (source / "CMakeLists.txt").read_text(errors="replace")
    match = re.search(r'set\(CUTLASS_REVISION "?v?([^")]+)', text)
    return match[1] if match else ""


def copies(site: Path, wanted: str, own: Path = OWN) -> list[Path]:
    """The best comes first: the user's, or the wanted version, or the newest."""
    if (own / VERSION_HEADER).is_file():
        return [own]
    found = [site / name for name in IN_WHEELS if (site / name / VERSION_HEADER).is_file()]
    if not found:
        raise ToolError(
            "no installed wheel has CUTLASS's headers",
            f"build with --cutlass DIR, where DIR is a checkout of CUTLASS {wanted}",
            code="bad-cutlass",
        )
    return sorted(
        found, key=lambda root: (version(root) == wanted, [*map(int, version(root).split("."))]), reverse=True
    )


def settings(roots: list[Path], site: Path, folder: Path) -> dict[str, str | Path]:
    """CMake's variables. `folder` stands in for the clone, and has no CMakeLists.txt, so none of CUTLASS is built."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, copy in _ELSEWHERE.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(site / copy)
    best = roots[0]
    return {
        "FETCHCONTENT_SOURCE_DIR_CUTLASS": folder,
        "CUTLASS_DIR": best if (best / "python").is_dir() else folder,
        "CUTLASS_INCLUDE_DIR": best / "include",
        "CUTLASS_TOOLS_UTIL_INCLUDE_DIR": next((r for r in roots if (r / UTILITIES).is_dir()), best)
        / UTILITIES,
    }
