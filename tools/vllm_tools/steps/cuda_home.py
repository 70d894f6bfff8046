"""Assemble a CUDA_HOME from NVIDIA's wheels, for the libraries that compile kernels at run time.

The wheels hold a whole compiler, but not in a toolkit's layout: there is no `lib64`, no unversioned
`libcudart.so` and nothing for `-lcuda` to find. This script adds those as links in a folder of its
own and changes nothing in site-packages.
"""

import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from vllm_tools.spec import errors

REQUIRED = {
    "bin/nvcc": "nvidia-cuda-nvcc",
    "include/cccl/cuda/std/version": "nvidia-cuda-cccl",
    "include/crt/host_config.h": "nvidia-cuda-crt",
    "include/cuda.h": "nvidia-cuda-runtime",
    "nvvm/bin/cicc": "nvidia-nvvm",
}

# cuda.h renames functions by macro; each setting reveals a different set of exported names.
API_VARIANTS = ((), ("-DCUDA_API_PER_THREAD_DEFAULT_STREAM",), ("-D__CUDA_API_VERSION_INTERNAL",))

CUDA_ERROR_STUB_LIBRARY = 34

PROOF = """
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda/std/cstdint>
__global__ void twice(__nv_bfloat16 *x) { x[threadIdx.x] = __hadd(x[0], x[0]); }
extern "C" cuda::std::int32_t start() { return cuInit(0); }
"""


class ToolkitError(errors.ToolError):
    """The wheels do not add up to a working toolkit."""

    def __init__(self, cause: str, fix: str = "keep the lock's versions of NVIDIA's wheels") -> None:
        super().__init__(cause, fix, code="bad-cuda-toolkit")


def run(*command: str | Path, source: str | None = None) -> str:
    """Run a tool and return what it printed."""
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except OSError as error:
        raise ToolkitError(f"cannot run {command[0]}: {error.strerror}", "install g++") from error
    if done.returncode:
        raise ToolkitError(f"{command[0]} failed:\n{done.stderr.strip()}")
    return done.stdout


def link_toolkit(wheels: Path, home: Path) -> None:
    """Lay out `home` like an installed toolkit, with links into `wheels`."""
    missing = [name for path, name in REQUIRED.items() if not (wheels / path).exists()]
    if missing:
        raise ToolkitError(f"{wheels} lacks the files of {', '.join(missing)}", "install them first")
    if home.exists():
        raise ToolkitError(f"{home} exists already", "use a base image without a CUDA toolkit")
    # nvcc takes `bin/..` for its root, so `bin` must be a real folder and not a link to one.
    for ours, theirs in (("bin", "bin"), ("lib64", "lib")):
        (home / ours).mkdir(parents=True)
        for path in sorted((wheels / theirs).iterdir()):
            (home / ours / path.name).symlink_to(path)
    (home / "lib").symlink_to("lib64")
    for name in ("include", "nvvm"):
        (home / name).symlink_to(wheels / name)
    for library in sorted((home / "lib64").glob("lib*.so.*")):
        unversioned = library.with_name(library.name.partition(".so.")[0] + ".so")
        if not unversioned.exists():
            unversioned.symlink_to(library.name)


def driver_functions(header: Path) -> list[str]:
    """Every function name that code including cuda.h can refer to."""
    names: set[str] = set()
    for defines in API_VARIANTS:
        declarations = run("gcc", "-E", "-P", *defines, "-x", "c", header)
        names.update(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", declarations))
    return sorted(names)


def write_driver_stub(home: Path) -> None:
    """Give `-lcuda` something to link against that the loader can never pick up.

    The stub defines the driver's functions because the linker drops a library that resolves nothing.
    It hides behind a linker script and has no library's name, so neither LD_LIBRARY_PATH nor
    ldconfig can turn it into a `libcuda.so.1` that shadows the real driver.
    """
    stubs = home / "lib64" / "stubs"
    stubs.mkdir()
    stub = stubs / "driver.link-only"
    source = "".join(
        f"int {name}(void) {{ return {CUDA_ERROR_STUB_LIBRARY}; }}\n"
        for name in driver_functions(home / "include" / "cuda.h")
    )
    flags = ("-shared", "-fPIC", "-nostdlib", "-s", "-Wl,-soname,libcuda.so.1")
    run("gcc", *flags, "-x", "c", "-", "-o", stub, source=source)
    (stubs / "libcuda.so").write_text(f'/* GNU ld script */\nINPUT("{stub}")\n')


def prove(home: Path) -> str:
    """Compile and link a kernel through `home` alone, and return nvcc's release line."""
    nvcc = home / "bin" / "nvcc"
    with tempfile.TemporaryDirectory() as scratch:
        source, library = Path(scratch, "proof.cu"), Path(scratch, "proof.so")
        source.write_text(PROOF)
        flags = ("-arch=sm_90a", "-shared", "-Xcompiler=-fPIC", "-cudart=shared", "-cudadevrt=none")
        run(nvcc, *flags, "-Xlinker=--no-undefined", source, "-lcuda", "-o", library)
    return next(line for line in run(nvcc, "--version").splitlines() if "release" in line)


def main() -> None:
    home = Path("/usr/local/cuda")
    link_toolkit(Path(sysconfig.get_path("platlib"), "nvidia", "cu13"), home)
    write_driver_stub(home)
    print(f"{home}: {prove(home)}")
