"""vLLM prefers a top-level `triton_kernels` to its vendored copy, and PyPI's is an unrelated project."""

from pathlib import Path

from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec.findings import Finding, Status

CHECK = "triton-kernels"
VENDORED = "vllm/third_party/triton_kernels"


def check(environment: Environment) -> Finding:
    if environment.device != "cuda":
        return Finding(CHECK, "skipped", "triton_kernels concerns CUDA images only")
    facts = environment.facts
    vendored = any(_has_kernels(folder / VENDORED) for folder in environment.search_path)
    top_level = [
        path
        for folder in environment.search_path
        for path in (folder / "triton_kernels", folder / "triton_kernels.py")
        if path.exists()
    ]
    owners = [str(dist) for dist in environment.distributions if dist.owns("triton_kernels/")]
    found = [f"{path} ({' and '.join(owners) or 'owned by no package'})" for path in top_level]
    problems, fixes = [], []

    if facts and facts.triton_kernels == "wheelhouse":
        if not (top_level and owners):
            problems.append("the wheelhouse's triton_kernels is not installed")
            fixes.append("supply a wheel that holds a top-level triton_kernels package")
    elif top_level and (facts or not _has_kernels(top_level[0])):
        problems.append("a top-level triton_kernels shadows vLLM's own copy")
        fixes.append("remove it; to override vLLM's copy on purpose, put its wheel in the wheelhouse")
    # Other people's images may hold a vLLM from before the copy was vendored.
    if not vendored and (facts or not top_level):
        problems.append(f"vLLM's own copy is missing from {VENDORED}")
        fixes.append("install a CUDA wheel of vLLM that was built with triton_kernels")

    if problems:
        status: Status = "fault" if facts or top_level else "warning"
        return Finding(CHECK, status, "; ".join(problems), found, "; ".join(fixes))
    if top_level:
        return Finding(CHECK, "ok", f"vLLM uses {found[0]}")
    return Finding(CHECK, "ok", "vLLM's own copy is there, and nothing shadows it")


def _has_kernels(package: Path) -> bool:
    # Later Triton releases call the module `matmul`.
    return any((package / module).is_file() for module in ("matmul_ogs.py", "matmul.py"))
