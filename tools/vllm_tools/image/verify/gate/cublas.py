"""A CUDA image's cuBLAS against the versions that are known to be faulty."""

import re

from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.findings import Finding, Status
from vllm_tools.spec.libraries import FIXED, faulty_range

CHECK = "cublas"
FIX = (
    "run `vllm-images lock` again for the release or the image file, and rebuild; in an image from elsewhere, "
    f"install nvidia-cublas=={FIXED['nvidia-cublas']} with --no-deps, which needs a torch for CUDA 13"
)


def wheels(environment: Environment) -> dict[str, str]:
    """The version of each installed cuBLAS wheel, by its name."""
    installed = environment.installed
    return {
        name: installed[name].version for name in installed if re.fullmatch(r"nvidia-cublas(-cu\d+)?", name)
    }


def judge(versions: dict[str, str], status: Status) -> Finding:
    """`versions` are those of the copies of cuBLAS that vLLM may use, by package or path."""
    if faulty := [
        f"{name} is {version}, in the faulty range {found}"
        for name, version in versions.items()
        if (found := faulty_range(version))
    ]:
        return Finding(CHECK, status, "cuBLAS can give wrong results on Blackwell GPUs", faulty, FIX)
    if not versions:
        return Finding(CHECK, "skipped", "no cuBLAS was found")
    return Finding(CHECK, "ok", f"{' and '.join(versions.values())} is outside the faulty ranges")


def check(environment: Environment) -> list[Finding]:
    """A warning, so that a lock or an offline folder that pins such a version still builds."""
    return [judge(wheels(environment), "warning")] if environment.device == "cuda" else []
