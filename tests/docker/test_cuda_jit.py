"""Run-time compilation with no GPU and no root, each tool through the library that needs it."""

import json

import pytest

from support.containers import RESTRICTED
from support.stand_in_driver import with_stand_in_driver

pytestmark = pytest.mark.cuda

OPTIONS = RESTRICTED | {"environment": {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"}}

TRITON = """
import json, pathlib, subprocess, sys
sys.path.insert(0, "/opt/vllm-images")
import triton
from vllm_tools.image.verify.doctor.probes import triton_kernel

pathlib.Path("/tmp/kernel.cubin").write_bytes(triton_kernel.cubin(90))
command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "/tmp/kernel.cubin"]
print(json.dumps(subprocess.check_output(command, text=True)))
"""

FLASHINFER = """
import json
from flashinfer.jit.{name} import gen_{name}_module

spec = gen_{name}_module()
spec.build()
module = spec.load()
print(json.dumps([str(spec.jit_library_path), module.implements_function("{function}")]))
"""

# The FP8 product that DeepGEMM instantiates on Hopper. Its own compile step starts by asking the GPU.
DEEP_GEMM_KERNEL = """
#include <deep_gemm/impls/sm90_fp8_gemm_1d2d.cuh>
using namespace deep_gemm;
void *instance() {
    return reinterpret_cast<void *>(&sm90_fp8_gemm_1d2d_impl<cute::UMMA::Major::K, 0, 4096, 7168, 1,
        128, 128, 128, 128, 128, 128, 4, 128, 256, 1, false, 132, GemmType::Normal, cutlass::bfloat16_t>);
}
"""
DEEP_GEMM = f"""
import json, os, pathlib, subprocess, sysconfig

pathlib.Path("/tmp/kernel.cu").write_text({DEEP_GEMM_KERNEL!r})
subprocess.run(
    [os.environ["CUDA_HOME"] + "/bin/nvcc", "-std=c++20", "--gpu-architecture=sm_90a", "-cubin",
     "--expt-relaxed-constexpr", "--expt-extended-lambda", "/tmp/kernel.cu", "-o", "/tmp/kernel.cubin",
     "-I" + sysconfig.get_path("platlib") + "/vllm/third_party/deep_gemm/include"],
    check=True,
)
print(json.dumps(subprocess.check_output(["readelf", "-sW", "/tmp/kernel.cubin"], text=True)))
"""

VLLM_DECIDES = """
import json, torch
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_supported
from vllm.utils.flashinfer import has_flashinfer

current_platform.import_kernels()
print(json.dumps({
    "cuda": current_platform.is_cuda(),
    "ops": hasattr(torch.ops._C, "silu_and_mul"),
    "flashinfer": has_flashinfer(),
    "deep_gemm": is_deep_gemm_supported(),
}))
"""


@pytest.fixture(scope="module")
def with_driver(module_containers, image):
    return with_stand_in_driver(module_containers, image)


def answer(containers, image, source, timeout=120, **options):
    result = containers.python(image, source, timeout, **OPTIONS | options)
    assert result.code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def test_triton_compiles_a_kernel_to_an_sm_90_cubin(containers, image):
    machine_code = answer(containers, image, TRITON)
    assert "code for sm_90" in machine_code
    assert "MUFU.EX2" in machine_code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("page", "append_paged_kv_cache"),
        ("sampling", "top_p_sampling_from_probs"),
    ],
)
def test_flashinfer_builds_links_and_loads_a_module(containers, with_driver, name, function):
    library, exported = answer(containers, with_driver, FLASHINFER.format(name=name, function=function), 900)
    assert library.startswith("/cache/")
    assert exported


def test_nvcc_compiles_a_deep_gemm_kernel(containers, image):
    assert "sm90_fp8_gemm_1d2d_impl" in answer(containers, image, DEEP_GEMM, 300)


def test_vllm_finds_flashinfer_and_deep_gemm_usable(containers, with_driver):
    decisions = answer(containers, with_driver, VLLM_DECIDES)
    assert decisions == {"cuda": True, "ops": True, "flashinfer": True, "deep_gemm": True}


@pytest.mark.slow
def test_without_cuda_home_vllm_switches_both_off(containers, with_driver):
    decisions = answer(containers, with_driver, VLLM_DECIDES, environment={"CUDA_HOME": "/nowhere"})
    assert decisions == {"cuda": True, "ops": True, "flashinfer": False, "deep_gemm": False}
