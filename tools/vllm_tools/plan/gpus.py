"""What the build argument GPU adds to a plan."""

from vllm_tools.common.gpu import flashinfer
from vllm_tools.plan.choices import Choices
from vllm_tools.spec.gpus import COMMON, Target, gpu_words
from vllm_tools.spec.requirements import read_lock

_PACKAGE = "flashinfer-python"


def has_prebuilt_modules(choices: Choices) -> bool:
    """FlashInfer's own package has the modules for every GPU, and FlashInfer would prefer it to ours."""
    installed = {*choices.wheelhouse, *choices.additions.versions}
    return choices.arguments.get("FLASHINFER_KERNELS") == "yes" or "flashinfer-jit-cache" in installed


def replaces_flashinfer(choices: Choices) -> bool:
    """Such a package arrives in a later layer than the modules, which would not fit it."""
    return _PACKAGE in {*choices.wheelhouse, *choices.additions.versions}


def flashinfer_targets(choices: Choices) -> dict[Target, bool]:
    """Those for which FlashInfer's modules are compiled, and whether each gets more than the sampler."""
    locked = _PACKAGE in read_lock(choices.lock_folder / "runtime.txt", choices.arch)
    if not locked or has_prebuilt_modules(choices) or replaces_flashinfer(choices):
        return {}
    common = COMMON if "all" in gpu_words(choices.arguments.get("GPU", "")) else ()
    named = [target for target in choices.gpus if flashinfer.used_on(target.capability)]
    return dict.fromkeys(common, False) | dict.fromkeys(named, True)


def flashinfer_paths(choices: Choices) -> list[str]:
    """What the gate must find."""
    return [f"{flashinfer.folder(target)}/sampling/sampling.so" for target in flashinfer_targets(choices)]
