"""Runs the start-up checks that apply to an image."""

from collections.abc import Callable, Iterator

from vllm_tools.image.start import (
    check_connectors,
    check_cpu,
    check_gpu,
    check_model,
    check_mounts,
    check_packages,
    check_signals,
    check_storage,
)
from vllm_tools.image.start.findings import Start, problem
from vllm_tools.spec.findings import Finding

Check = Callable[[Start], Iterator[Finding]]

_EVERY_DEVICE: list[Check] = [
    check_storage.shared_memory,
    check_storage.temporary_folder,
    check_storage.socket_folder,
    check_storage.compile_caches,
    check_storage.model_cache,
    check_storage.free_space,
    check_mounts.unused_mounts,
    check_mounts.misplaced_modules,
    check_model.readable_weights,
    check_model.audio_extra,
    check_connectors.kv_connectors,
    check_connectors.ray_backend,
    check_packages.shadowed_packages,
    check_packages.recorded_changes,
    check_signals.shell_as_init,
]
_BY_DEVICE: dict[str, list[Check]] = {
    "cpu": [
        check_cpu.instruction_set,
        check_cpu.arm_bfloat16,
        check_cpu.triton_cpu,
        check_cpu.memory,
        check_cpu.cpu_quota,
        check_cpu.warm_start,
    ],
    "cuda": [check_gpu.gpu],
}


def _findings(check: Check, start: Start) -> Iterator[Finding]:
    try:
        yield from check(start)
    except OSError as error:  # Such as a stale NFS mount, which vLLM may never touch.
        yield problem(f"The check {check.__name__} could not finish: {error}.", "check that path's mount.")


def run(start: Start) -> list[Finding]:
    """Every finding, the fatal ones last, where they are seen."""
    checks = _EVERY_DEVICE + _BY_DEVICE.get(start.image.device, [])
    findings = [finding for check in checks for finding in _findings(check, start)]
    return sorted(findings, key=lambda finding: finding.status == "fault")
