"""The driver loads the GPU code in vLLM's extensions. Importing them proves nothing: a unit is loaded on first use."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vllm_tools.common.gpu import compat, driver, fatbin, inventory
from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes.libraries import libraries_of
from vllm_tools.spec.findings import Finding, counted
from vllm_tools.spec.gpus import cuda_of_ptx, dotted

CHECK = "gpu-code"
OUT_OF_MEMORY = 2


class Candidate(NamedTuple):
    library: Path
    unit: fatbin.Unit
    code: fatbin.Code


def probe(context: Context) -> Iterator[Finding]:
    os.environ["CUDA_MODULE_LOADING"] = "EAGER"  # The driver reads this when it is initialised.
    if context.device != "cuda":
        yield Finding(CHECK, "skipped", "GPU code concerns CUDA images only")
    elif reason := context.why_no_gpu():
        yield Finding(CHECK, "skipped", reason)
    else:
        library = ctypes.CDLL(driver.LIBRARY)
        found = driver.examine(library)
        units = {path: fatbin.units(path) for path in libraries_of("vllm")}
        for gpu in found.gpus:
            yield _check(library, found, gpu, units)


def _check(
    library: ctypes.CDLL, found: driver.Driver, gpu: driver.Gpu, units: dict[Path, list[fatbin.Unit]]
) -> Finding:
    candidates = [
        Candidate(path, unit, code)
        for path, held in units.items()
        for unit in held
        if (code := inventory.best_code(unit.code, gpu.capability))
    ]
    if not candidates:
        return Finding(CHECK, "fault", f"vLLM has no kernels for the {gpu}", fix="use another GPU")
    handle = ctypes.c_void_p()
    error = library.cuDevicePrimaryCtxRetain(ctypes.byref(handle), gpu.handle) or library.cuCtxSetCurrent(
        handle
    )
    results = {} if error else _load_all(library, candidates)
    if error or OUT_OF_MEMORY in results.values():
        summary = f"could not check: the {gpu} answers {_name(library, error or OUT_OF_MEMORY)}"
        return Finding(CHECK, "unknown", summary, fix="check again when no server uses this GPU")
    if not (refused := {each: error for each, error in results.items() if error}):
        untried = len(candidates) - len(results)
        more = f"; {untried} more have the same kind of PTX as one that it compiled" if untried else ""
        return Finding(CHECK, "ok", f"the driver loaded {counted(len(results), 'unit')} on the {gpu}{more}")

    counts = Counter((each.library, error) for each, error in refused.items())
    details = [
        f"{inventory.describe(inventory.module_name(path.name), count, len(units[path]))}: {_name(library, error)}"
        for (path, error), count in sorted(counts.items())
    ]
    needed = max((cuda_of_ptx(each.code.ptx) for each in refused if each.code.ptx), default=found.cuda)
    fix = "reinstall vLLM; if that does not help, upgrade the host's driver"
    if needed > found.cuda:
        fix = compat.ways_out(os.environ, needed)
    summary = (
        f"a driver for CUDA {dotted(found.cuda)} cannot load {counted(len(refused), 'unit')} on the {gpu}"
    )
    return Finding(CHECK, "fault", summary, details, fix)


def _load_all(library: ctypes.CDLL, candidates: list[Candidate]) -> dict[Candidate, int]:
    """The driver's answer for each unit. Compiling all PTX takes minutes, so the smallest of each kind is enough."""
    results = {}
    compiled = set()
    for each in sorted(candidates, key=lambda each: each.unit.size):
        if each.code not in compiled:
            results[each] = _load(library, each)
            if each.code.ptx and not results[each]:
                compiled.add(each.code)
    return results


def _load(library: ctypes.CDLL, candidate: Candidate) -> int:
    with candidate.library.open("rb") as file:
        file.seek(candidate.unit.offset)
        image = file.read(candidate.unit.size)
    module = ctypes.c_void_p()
    return int(library.cuModuleLoadData(ctypes.byref(module), image) or library.cuModuleUnload(module))


def _name(library: ctypes.CDLL, error: int) -> str:
    name = ctypes.c_char_p()
    library.cuGetErrorName(error, ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {error}"
