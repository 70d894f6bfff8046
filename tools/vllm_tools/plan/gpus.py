"""What the build argument GPU adds to a plan."""

from vllm_tools.common.gpu import flashinfer
from vllm_tools.plan.choices import Choices
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.gpus import Target


def has_prebuilt_modules(choices: Choices) -> bool:
    """FlashInfer's own package has the modules for every GPU, and FlashInfer would prefer it to ours."""
    installed = {*choices.wheelhouse, *choices.additions.versions}
    return choices.arguments.get("FLASHINFER_KERNELS") == "yes" or "flashinfer-jit-cache" in installed


def flashinfer_targets(choices: Choices) -> list[Target]:
    """Those for which FlashInfer's modules are compiled."""
    if has_prebuilt_modules(choices):
        return []
    targets = [target for target in choices.gpus if flashinfer.used_on(target.capability)]
    if targets and "flashinfer-python" in choices.additions.versions:
        raise ToolError(
            "the image file replaces flashinfer-python in a late layer, after --gpu has compiled the lock's version",
            "leave out --gpu, or the override",
            code="conflicting-options",
        )
    return targets


def flashinfer_paths(choices: Choices) -> list[str]:
    """What the gate must find."""
    return [f"{flashinfer.folder(target)}/sampling/sampling.so" for target in flashinfer_targets(choices)]
