"""A tiny release of vLLM for CUDA: a CMake project of the real one's shape, with its files on a loopback index.

As the real project does, it clones CUTLASS, includes an external project, and generates a source file.
"""

import difflib
import json
import shutil
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import builds
from support.loopback import answering
from support.stand_ins import FROM_PYPI, RELEASE, stand_in_vllm, tiny_cuda
from vllm_images.network import host_network
from vllm_tools.common.kernels.cuda.cutlass import PARTS, VERSION_HEADER
from vllm_tools.spec.wheels import sha256

MAIN, MOE = "_C_stable_libtorch", "_moe_C_stable_libtorch"

PROJECT = """\
cmake_minimum_required(VERSION 3.26)
project(tiny LANGUAGES CXX)
string(REPLACE "." "" CMAKE_CUDA_ARCHITECTURES "$ENV{TORCH_CUDA_ARCH_LIST}")
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
enable_language(CUDA)
include(FetchContent)
set(CUTLASS_REVISION "v4.7.1")
FetchContent_Declare(cutlass GIT_REPOSITORY file:///absent GIT_TAG ${CUTLASS_REVISION})
FetchContent_MakeAvailable(cutlass)
include(cmake/extension.cmake)
include(cmake/external_projects/attention.cmake)
execute_process(COMMAND ${VLLM_PYTHON_EXECUTABLE} generate.py WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}/csrc/moe)
if(100 IN_LIST CMAKE_CUDA_ARCHITECTURES)
  set(BLACKWELL csrc/other_gpu.cu)
endif()
extension(_C_stable_libtorch csrc/main.cu ${BLACKWELL})
extension(_moe_C_stable_libtorch csrc/moe/sum.cu csrc/moe/generated.cpp)
extension(spinloop csrc/spinloop.cpp)
"""
EXTENSION = """\
function(extension name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .abi3.so)
  target_include_directories(${name} PRIVATE csrc ${CUTLASS_INCLUDE_DIR})
  install(TARGETS ${name} LIBRARY DESTINATION vllm COMPONENT ${name})
endfunction()
"""
KERNEL = "__global__ void kernel(int *x) { *x = SHARED; }\n"
SOURCE = {
    ".gitignore": "*.so\n/build/\n__pycache__/\ngenerated.cpp\n",
    "CMakeLists.txt": PROJECT,
    "cmake/extension.cmake": EXTENSION,
    "cmake/external_projects/attention.cmake": 'message(FATAL_ERROR "clones v1")\nset(GLUE csrc/glue.cpp)\n',
    "csrc/glue.cpp": "// part of the external project\n",
    "csrc/other_gpu.cu": "// only for Blackwell\n",
    "csrc/common.h": "#define SHARED 0\n",
    "csrc/main.cu": '#include <cutlass/version.h>\n#include "common.h"\n'
    f'{KERNEL}extern "C" int answer() {{ return CUTLASS_MINOR; }}\n',
    "csrc/moe/sum.cu": f'#include "sum.cuh"\n{KERNEL}extern "C" int answer() {{ return SUM; }}\n',
    "csrc/moe/sum.cuh": '#include "../common.h"\n#define SUM 1\n',
    "csrc/moe/generate.py": "open('generated.cpp', 'w').write('int generated = 1;')\n",
    "csrc/spinloop.cpp": 'extern "C" int answer() { return 1; }\n',
    "requirements/cuda.txt": "oss-harmony\n",
    "tests/vllm_test_utils/setup.py": "import setuptools\nsetuptools.setup(name='vllm_test_utils', version='0.1')\n",
}


def version_header(minor):
    return f"#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR {minor}\n#define CUTLASS_PATCH 1\n"


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def cutlass_checkout(folder, minor):
    return write_files(
        folder, {f"{part}/README": "" for part in PARTS} | {VERSION_HEADER: version_header(minor)}
    )


def patch(folder, name, old, new):
    """Write a patch that replaces a text in one file of the tree."""
    assert old in SOURCE[name]
    before, after = (
        text.splitlines(keepends=True) for text in (SOURCE[name], SOURCE[name].replace(old, new))
    )
    path = folder / f"{Path(name).name}.patch"
    path.write_text("".join(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}")))
    return path


@dataclass
class TinyRelease:
    options: list[str]
    """For `vllm-images build`, which also needs `environment`."""
    environment: dict[str, str]
    tree: Path
    wheel: Path


@contextmanager
def tiny_release(folder):
    tiny = tiny_cuda(folder)
    next(tiny.wheelhouse.glob("vllm-*.whl")).unlink()
    headers = {f"vllm/third_party/fmha_sm100/cutlass/{VERSION_HEADER}": version_header(8)}
    wheel = stand_in_vllm(folder, "cuda", more_files=headers)
    tree = write_files(folder / f"vllm-{RELEASE}", SOURCE)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(
            tree, [n for n in archive.namelist() if n.endswith(".py") and "third_party" not in n]
        )
    sdist = Path(shutil.make_archive(tree, "gztar", folder, tree.name))

    record = tiny.locks / RELEASE / "release.json"
    release = json.loads(record.read_text())
    release["sdist"]["sha256"], release["wheels"]["x86_64"]["sha256"] = sha256(sdist), sha256(wheel)
    record.write_text(json.dumps(release))

    pypi = host_network().index_url.rstrip("/")
    others = ["uv", *(name for names in FROM_PYPI["cuda"].values() for name in names)]
    pages = {f"/simple/{name}/": (302, {"Location": f"{pypi}/{name}/"}, b"") for name in others}
    pages |= {f"/{file.name}": (200, {}, file.read_bytes()) for file in (wheel, sdist)}
    links = "".join(f'<a href="/{file.name}">{file.name}</a>' for file in (wheel, sdist))
    pages["/simple/vllm/"] = (200, {"Content-Type": "text/html"}, links.encode())
    with answering(pages) as index:
        environment = builds.with_local_base(tiny.environment | {"PYPI_INDEX": f"{index.url}/simple"})
        yield TinyRelease(tiny.options, environment, tree, wheel)
