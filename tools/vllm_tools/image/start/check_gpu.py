"""The start-up check of the CUDA images: a usable GPU, and a driver that can load vLLM's kernels on it."""

from collections.abc import Iterator
from pathlib import Path

from vllm_tools.common.gpu import compat, device_files, driver, flashinfer, inventory
from vllm_tools.common.gpu.driver import Driver, Gpu
from vllm_tools.common.kernels import record
from vllm_tools.image.start.findings import Start, problem
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.findings import Finding
from vllm_tools.spec.gpus import CUDA, Version, dotted, gpu_named

CUDA_MAJOR = CUDA[0]


def gpu(start: Start, library: str = driver.LIBRARY) -> Iterator[Finding]:
    if start.options.number("data-parallel-size-local", 1) == 0:
        return  # Only the API server runs here.
    root = start.system.root
    if compat.switched_on(start.environ) and not compat.folder(start.environ, root):
        yield problem(
            f"{compat.SWITCH} is set, but there are no forward-compatibility libraries, so it has no effect.",
            f"build with --cuda-compat, or mount them and set {compat.PATH_VARIABLE}.",
        )
    try:
        found = driver.ask({**start.environ, **compat.variables(start.environ, root)}, library)
    except OSError as error:
        yield problem(f"The NVIDIA driver could not be checked: {error}.", "check `nvidia-smi` on the host.")
        return
    if not found:
        yield _no_gpu(start, "the NVIDIA driver (libcuda.so.1) is not in this container")
    elif found.cuda[0] < CUDA_MAJOR:
        yield problem(
            f"The NVIDIA driver is too old: it supports CUDA {dotted(found.cuda)}, "
            f"and this image needs CUDA {CUDA_MAJOR}.",
            compat.ways_out(start.environ, CUDA, root),
            fatal=True,
        )
    elif found.error:
        yield _unusable(start, found.error)
    else:
        compiled = record.installed(start.site)
        wanted = [gpu_named(name).capability for name in compiled.gpus] if compiled else []
        others = [each for each in found.gpus if wanted and each.capability not in wanted]
        for each in found.gpus:
            if each in others:
                yield _compiled_for_others(each, wanted, fatal=others == list(found.gpus))
                continue
            yield from _kernels(start, found, each)
            yield from _flashinfer_modules(start, each)


def _compiled_for_others(gpu: Gpu, capabilities: list[Version], fatal: bool) -> Finding:
    """vLLM's build leaves out the kernels that those GPUs do not need, so even a near relative may lack one."""
    return problem(
        f"vLLM's kernels in this image were compiled for compute capability {', '.join(map(dotted, capabilities))}, "
        f"and not for the {gpu}.",
        f"build with --gpu {dotted(gpu.capability)} as well, or use another GPU.",
        fatal=fatal,
    )


def _no_gpu(start: Start, why: str) -> Finding:
    fix = f"{start.advice('gpu')}. With no GPU, use the CPU image."
    return problem(f"No GPU is visible: {why}.", fix, fatal=True)


def _unusable(start: Start, error: int) -> Finding:
    root = start.system.root
    if closed := device_files.closed(root):
        cause, fix = device_files.explain(closed, start.environ)
        return problem(f"The GPU cannot be used: {cause}.", f"{fix}.", fatal=True)
    if error in compat.REFUSALS and compat.variables(start.environ, root):
        return problem(
            f"The forward-compatibility libraries do not suit this host (CUDA error {error}). "
            "They need a data-centre GPU, and a driver that is older than they are and that they support.",
            f"unset {compat.SWITCH}, and upgrade the host's driver if it is too old.",
            fatal=True,
        )
    if not device_files.present(root):
        return _no_gpu(start, f"the NVIDIA driver is here but finds no device (CUDA error {error})")
    # The workers may run elsewhere, as under Ray, or the fault may pass, as when the fabric manager is still starting.
    return problem(
        f"The NVIDIA driver cannot use the GPU (CUDA error {error}).",
        "check CUDA_VISIBLE_DEVICES, and `nvidia-smi` on the host.",
    )


def _kernels(start: Start, found: Driver, gpu: Gpu) -> Iterator[Finding]:
    try:
        code = inventory.installed(Path(start.site, "vllm"), Path(start.system.root + str(inventory.RECORD)))
    except ToolError as error:
        yield problem(f"vLLM's kernels were not checked: {error.cause}.", f"{error.fix}.")
        return
    if failing := inventory.shortfalls(code, gpu.capability, found.cuda):
        needed = max(each.cuda for each in failing)
        effect = "A model that needs one of them fails with a PTX error when it first calls it."
        fix = compat.ways_out(start.environ, needed, start.system.root)
        if _needs_flash_attention_2(start, gpu, failing):
            effect = (
                "FlashAttention 2 is vLLM's default on this GPU, so most models will fail with a PTX error."
            )
            fix += " For a text model that is not quantised, --attention-backend TRITON_ATTN avoids these kernels."
        yield problem(
            f"Some of vLLM's kernels cannot load on the {gpu}: they need a driver for CUDA {dotted(needed)}, "
            f"and this one supports {dotted(found.cuda)}. {effect}"
            + "".join(f"\n  - {each}" for each in failing),
            fix,
        )
    elif code and not inventory.has_code(code, gpu.capability):
        yield problem(
            f"vLLM has no kernels for the {gpu}.",
            "use another GPU, or leave this one out with CUDA_VISIBLE_DEVICES.",
            fatal=not any(inventory.has_code(code, each.capability) for each in found.gpus),
        )


def _needs_flash_attention_2(start: Start, gpu: Gpu, failing: list[inventory.Shortfall]) -> bool:
    """Hopper and data-centre Blackwell have later versions."""
    backend = str(start.options.get("attention-backend") or "FLASH_ATTN").upper()
    return (
        gpu.capability[0] not in (9, 10)
        and backend in ("FLASH_ATTN", "AUTO")
        and any(each.extension == inventory.FLASH_ATTENTION_2 for each in failing)
    )


def _flashinfer_modules(start: Start, gpu: Gpu) -> Iterator[Finding]:
    built = flashinfer.built_for(start.system.root)
    if (
        built
        and flashinfer.used_on(gpu.capability)
        and not any(each.runs_on(gpu.capability) for each in built)
    ):
        yield problem(
            f"The image has FlashInfer's modules for {', '.join(map(str, built))} and not for the {gpu}, "
            "so the first start compiles them.",
            f"build with --gpu {dotted(gpu.capability)} as well, or keep /cache on a volume.",
        )
