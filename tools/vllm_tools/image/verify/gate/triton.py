"""triton-cpu and the generic GPU Triton share one name, and only the first runs vLLM's CPU kernels."""

from importlib.metadata import PathDistribution

from vllm_tools.image.verify.gate.environment import Distribution, Environment
from vllm_tools.spec.facts import Facts
from vllm_tools.spec.findings import Finding

KEEP_IT_OUT = (
    "keep the generic wheel out: `strip_pins.py FILE --drop triton`, then install with --no-deps, "
    "or use `vllm-add`"
)


def check(environment: Environment) -> Finding:
    if environment.device != "cpu":
        return Finding("triton", "skipped", "triton-cpu concerns CPU images only")
    facts = environment.facts
    # Nightly builds install the same `triton` folder under other distribution names.
    providers = [
        dist
        for dist in environment.installed.values()
        if dist.name == "triton" or dist.owns("triton/__init__.py")
    ]
    generic = [
        f"{dist} has no CPU backend ({dist.site / 'triton'})"
        for dist in providers
        if not _is_cpu(dist, facts)
    ]
    if facts and facts.triton_cpu and (generic or not providers):
        summary = "triton-cpu was asked for and is not what is installed"
        return Finding("triton", "fault", summary, generic or ["no triton is installed"], KEEP_IT_OUT)
    if generic and environment.arch == "x86_64":
        return Finding("triton", "fault", "a generic triton is in an x86 CPU image", generic, KEEP_IT_OUT)
    if providers and not generic:
        return Finding("triton", "ok", f"{providers[0]} is installed, and no generic triton")
    if facts and facts.triton_cpu_required and environment.arch == "x86_64":
        summary = f"vLLM {facts.release} does not start on x86 without triton-cpu"
        return Finding("triton", "fault", summary, fix=f"put {facts.triton_cpu_url} in the wheelhouse")
    if generic:
        return Finding("triton", "ok", f"{providers[0]} is generic, which does no harm on {environment.arch}")
    return Finding("triton", "ok", "no generic triton is installed (and no triton-cpu)")


def _is_cpu(dist: Distribution, facts: Facts | None) -> bool:
    """A wheel can be relabelled +cpu, so an image that has a plan must have the backend itself."""
    plugins = PathDistribution(dist.info).entry_points.select(group="triton.backends", name="cpu")
    by_name = "cpu" in dist.local.split(".") and not (facts and facts.built_by)
    return by_name or bool(plugins) or dist.owns("triton/backends/cpu/")
