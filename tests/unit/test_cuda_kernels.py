"""Compiling vLLM's CUDA kernels: the options, the refusals, and which CUTLASS and which files are used."""

import pytest

from support.command import fails, succeeds, vllm_images
from support.tiny_source import SOURCE, cutlass_checkout, version_header, write_files
from support.wheels import make_wheel
from vllm_images.build.recipe import make_recipe
from vllm_images.build.request import Request
from vllm_images.network import Network
from vllm_tools.common.kernels.cmake import Unit
from vllm_tools.common.kernels.cuda import cutlass
from vllm_tools.common.kernels.includes import files_read
from vllm_tools.common.wheel import external, tree
from vllm_tools.plan import cutlass as cutlass_step
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.options import settle

H100 = ["--device", "cuda", "--gpu", "h100"]


def printed(*options):
    done = vllm_images("build", "--print", *options)
    succeeds(done)
    return done.stdout


def test_only_a_request_compiles(tmp_path):
    assert "=KERNELS=" not in printed(*H100)
    assert "=KERNELS=compiled" in printed(*H100, "--compile-kernels")
    assert "=KERNELS=compiled" in printed(*H100, "--cutlass", cutlass_checkout(tmp_path, 7))
    assert "=KERNELS=compiled" in printed("--sources", "upstream", "--compile-kernels")


def test_a_change_compiles_only_what_it_touches():
    recipe = make_recipe(Request("cuda", gpu=["h100"]), Network(), "x86_64", compile_kernels=True)
    assert recipe.arguments["KERNELS"] == "changed"


def test_the_cpu_cannot_compile_only_some_extensions():
    with pytest.raises(ToolError, match="choose from: prebuilt, compiled"):
        settle("cpu", "amd64", {"KERNELS": "changed"})


def test_options_that_cannot_work_are_refused(tmp_path):
    def refusal(*options):
        return fails(vllm_images("build", "--print", *options))

    make_wheel(tmp_path, "vllm", "0.35.0")
    assert "add --gpu ARCH" in refusal("--device", "cuda", "--compile-kernels")
    assert "nothing is to be compiled" in refusal(*H100, "--compile-kernels", "--wheelhouse", tmp_path)
    assert "has no include/cutlass/version.h" in refusal(*H100, "--cutlass", tmp_path)
    assert "does not apply to the cpu image" in refusal("--cutlass", tmp_path)


@pytest.mark.parametrize(
    "name", ["cmake/external_projects/attention.cmake", "cmake/external_projects/new.cmake", "csrc/glue.cpp"]
)
def test_a_change_to_an_external_project_is_refused(tmp_path, name):
    release = write_files(tmp_path / "release", SOURCE)
    changed = write_files(tmp_path / "changed", SOURCE | {"csrc/main.cu": "changed"})
    external.refuse_changes(release, changed)
    with pytest.raises(ToolError, match=f"(?s){name} belong to an external project.*--wheelhouse"):
        external.refuse_changes(release, write_files(changed, {name: "changed"}))


@pytest.mark.parametrize("name", ["csrc/rocm/attention.cu", "csrc/cpu/utils.cpp", "csrc/moe/README.md"])
def test_a_change_for_other_hardware_compiles_no_cuda(name):
    assert not tree.affects_kernels(name, "cuda")


@pytest.mark.parametrize(("pinned", "expected"), [("4.5.1", "4.5.1"), ("4.7.1", "4.10.1")])
def test_the_pinned_cutlass_is_preferred_to_the_newest(tmp_path, pinned, expected):
    for folder, minor in zip(cutlass.IN_WHEELS, (10, 5), strict=True):
        write_files(tmp_path / folder, {cutlass.VERSION_HEADER: version_header(minor)})
    assert cutlass.version(cutlass.copies(tmp_path, pinned, tmp_path / "own")[0]) == expected
    own = cutlass_checkout(tmp_path / "own", 1)
    assert cutlass.copies(tmp_path, pinned, own) == [own]


def test_with_no_cutlass_the_option_is_named(tmp_path):
    with pytest.raises(ToolError, match="--cutlass DIR"):
        cutlass.copies(tmp_path, "4.7.1", tmp_path / "own")


def test_a_cutlass_folder_with_only_headers_is_refused(tmp_path):
    write_files(tmp_path / "headers", {cutlass.VERSION_HEADER: version_header(7)})
    with pytest.raises(ToolError, match="has no tools/util/include"):
        cutlass_step.install(tmp_path / "headers", tmp_path / "out")


def test_a_cutlass_header_with_no_version_is_refused(tmp_path):
    write_files(cutlass_checkout(tmp_path / "cutlass", 7), {cutlass.VERSION_HEADER: ""})
    with pytest.raises(ToolError, match="has no version"):
        cutlass_step.install(tmp_path / "cutlass", tmp_path / "out")


def test_includes_are_followed_through_headers_search_paths_and_cycles(tmp_path):
    files = {
        "a/unit.cu": '#ifdef X\n  # include "near.h"\n#endif\n#include <far.h>\n#include <vector>\n',
        "a/near.h": '#include "../b/up.h"\n#include "removed.h"\n',
        "b/up.h": '#include "../a/near.h"\n',
        "c/far.h": "",
    }
    write_files(tmp_path, files | {"a/unread.h": ""})
    unit = Unit(tmp_path / "a/unit.cu", "unit.o", ["nvcc", f"-I{tmp_path}/c"])
    read = files_read(unit, tmp_path, [tmp_path / "a/removed.h"])
    assert read == {tmp_path / name for name in (*files, "a/removed.h")}


def test_a_header_that_the_command_line_includes_is_read(tmp_path):
    files = {"unit.cu": "", "compat.h": '#include "more.h"\n', "more.h": ""}
    write_files(tmp_path, files)
    unit = Unit(tmp_path / "unit.cu", "unit.o", ["nvcc", "-include", f"{tmp_path}/compat.h"])
    assert files_read(unit, tmp_path) == {tmp_path / name for name in files}
