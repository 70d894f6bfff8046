"""Runs the start-up checks that apply to an image."""

from collections.abc import Callable, Iterator

from vllm_tools.launcher import check_cpu, check_gpu, check_storage
from vllm_tools.launcher.findings import Finding, Start

Check = Callable[[Start], Iterator[Finding]]

_STORAGE: list[Check] = [
    check_storage.shared_memory,
    check_storage.temporary_folder,
    check_storage.compile_caches,
    check_storage.model_cache,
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


def run(start: Start) -> list[Finding]:
    """Every finding, the fatal ones last, where they are seen."""
    checks = _STORAGE + _BY_DEVICE[start.image.device]
    return sorted((finding for check in checks for finding in check(start)), key=lambda found: found.fatal)
