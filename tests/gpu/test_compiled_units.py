"""The driver loads all the GPU code that the build compiled. It takes a minute to compile some units' PTX."""

import ctypes
import multiprocessing
import os

import pytest

from vllm_tools.common.gpu import driver, fatbin, inventory


def load(path, unit):
    """The driver's answer, in a process that has no other GPU code."""
    os.environ["CUDA_MODULE_LOADING"] = "EAGER"
    cuda, context, module = ctypes.CDLL(driver.LIBRARY), ctypes.c_void_p(), ctypes.c_void_p()
    with path.open("rb") as file:
        file.seek(unit.offset)
        return (
            cuda.cuInit(0)
            or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            or cuda.cuCtxSetCurrent(context)
            or cuda.cuModuleLoadData(ctypes.byref(module), file.read(unit.size))
            or cuda.cuModuleUnload(module)
        )


@pytest.mark.parametrize("name", ["_moe_C_stable_libtorch", "_C_stable_libtorch"])
def test_the_driver_loads_every_unit_for_this_gpu(compiled, real_driver, name):
    path, capability = compiled(name), real_driver.gpus[0].capability
    units = fatbin.units(path)
    fitting = [unit for unit in units if inventory.best_code(unit.code, capability)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        work = [(path, unit) for unit in sorted(fitting, key=lambda unit: -unit.size)]
        answers = pool.starmap(load, work, chunksize=1)
    print(f"{name}: {len(units)} units, of which {len(fitting)} fit this GPU and {answers.count(0)} load")
    assert set(answers) == {0}
