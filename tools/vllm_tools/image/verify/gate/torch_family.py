"""torch and the libraries that link against it must come from one build."""

import re

from vllm_tools.image.verify.gate.environment import Distribution, Environment
from vllm_tools.spec.devices import TORCH_FAMILY
from vllm_tools.spec.findings import Finding, Status

FIX = "install the whole family from one index: all +cpu, all from PyPI, or all with one +cuNNN"


def check(environment: Environment) -> Finding:
    members = [environment.installed[name] for name in TORCH_FAMILY if name in environment.installed]
    if not members:
        return Finding("torch-family", "skipped", "torch is not installed")
    # PyPI allows no label in a version, so its wheels name their build only in version.py, if at all.
    inner = {dist: _inner_label(dist) for dist in members}
    builds = {dist.local or inner[dist] for dist in members}
    details = [
        f"{dist} ({dist.name}/version.py says +{inner[dist]})"
        if inner[dist] not in ("", dist.local)
        else str(dist)
        for dist in members
    ]
    # PyPI's own wheels of one release are built with different minor versions of CUDA, and work together.
    kinds = (_kind(label) for dist in members for label in (dist.local, inner[dist]))
    named = {re.sub(r"^(cu\d+)\d$", r"\1", kind) for kind in kinds if kind}
    if len(named) > 1 or len({_kind(dist.local) for dist in members} - {""}) > 1:
        return Finding("torch-family", "fault", "the torch family mixes builds", details, FIX)
    if len(builds) > 1 and len({bool(dist.local) for dist in members}) > 1:
        # Other people's images often take an unlabelled torchcodec from PyPI, and may well work.
        status: Status = "fault" if environment.facts else "warning"
        return Finding("torch-family", status, "the torch family mixes builds", details, FIX)
    if environment.device == "cuda" and named == {"cpu"}:
        return Finding(
            "torch-family",
            "fault",
            "vLLM is built for CUDA and torch is not",
            details,
            "install PyPI's torch",
        )
    return Finding("torch-family", "ok", f"one build: {', '.join(map(str, members))}")


def _inner_label(dist: Distribution) -> str:
    try:
        source = (dist.site / dist.name / "version.py").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
    match = re.search(r"""^__version__\s*=\s*["'][^"'+]*\+([^"']+)""", source, re.MULTILINE)
    return match[1] if match else ""


def _kind(label: str) -> str:
    """The device part of a label. A commit hash, as in a build from source, names none."""
    match = re.match(r"cpu|xpu|cu\d+|rocm\d+(\.\d+)?", label)
    return match[0] if match else ""
