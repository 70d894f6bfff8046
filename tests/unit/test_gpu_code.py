"""GPU names, the code in a wheel, and what a driver can load of it."""

import json
import shutil

import pytest

from support import gpu_code
from support.manual import read
from vllm_images.build.summary import newer_drivers
from vllm_tools.common.gpu import fatbin, inventory
from vllm_tools.common.gpu.fatbin import Code
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.gpus import GPUS, Target, cuda_of_ptx, dotted, driver_for, gpu_named, wanted_gpus


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return gpu_code.vllm_package(tmp_path_factory.mktemp("site"))


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("", []),
        ("h100", ["9.0a"]),
        ("H100, 9.0;9.0a sm_90a\n", ["9.0a"]),
        ("b200,a100,l40s", ["8.0", "8.9", "10.0a"]),
        ("12.0 12.0a 12.0f", ["12.0f"]),
        ("RTX 4090, RTX PRO 6000 rtx-3090", ["8.6", "8.9", "12.0f"]),
    ],
)
def test_every_spelling_of_a_gpu_gives_one_target(text, targets):
    assert [str(target) for target in wanted_gpus(text)] == targets


@pytest.mark.parametrize("text", ["v100", "7.0", "8.0a", "9.0f", "9", "9.0+PTX", "native"])
def test_an_unknown_gpu_is_refused_with_the_known_ones(text):
    with pytest.raises(ToolError, match=r"unknown GPU(.|\n)*9\.0 \(h100"):
        wanted_gpus(text)


def test_each_name_is_declared_once_and_is_in_the_manual():
    for target, names in GPUS.items():
        assert {gpu_named(name) for name in (*names, str(target))} == {target}
        assert f"| `{dotted(target.capability)}` | {', '.join(f'`{name}`' for name in names)} |" in read(
            "cuda.md"
        )


@pytest.mark.parametrize(
    ("ptx", "driver"),
    [((9, 0), "R580 or newer"), ((9, 2), "R595 or newer"), ((9, 9), "a release for CUDA 13.9 or newer")],
)
def test_the_driver_of_a_ptx_version(ptx, driver):
    assert driver_for(cuda_of_ptx(ptx)) == driver


def test_units_are_read_across_padding(tmp_path):
    content = gpu_code.unit("80@9.2 90a") + bytes(16) + gpu_code.unit("120f")
    first, second = fatbin.units(path := gpu_code.library(tmp_path / "a.so", content))
    assert first.code == {Code(Target(8, 0), (9, 2)), Code(Target(9, 0, "a"))}
    assert second.code == {Code(Target(12, 0, "f"))}
    assert path.read_bytes()[second.offset :][: second.size] == gpu_code.unit("120f")


def test_a_file_with_no_gpu_code_has_no_units(tmp_path):
    (tmp_path / "script.so").write_text("INPUT(other.so)")
    assert fatbin.units(tmp_path / "script.so") == fatbin.units(tmp_path / shutil.which("sh")) == []


@pytest.mark.parametrize(
    "content",
    [b"not a fat binary at all", gpu_code.unit("80")[:-8], gpu_code.unit("80")[:16] + bytes(72)],
    ids=["no magic number", "cut short", "an empty entry"],
)
def test_damaged_gpu_code_is_named(tmp_path, content):
    with pytest.raises(ToolError, match=r"GPU code in .*a\.so cannot be read"):
        fatbin.units(gpu_code.library(tmp_path / "a.so", content))


@pytest.mark.parametrize(
    ("unit", "capability", "taken"),
    [
        ("80@9.2 80", (8, 9), Code(Target(8, 0))),
        ("80@9.2 80", (9, 0), Code(Target(8, 0), (9, 2))),
        ("80@9.0 90@9.2 90", (12, 0), Code(Target(9, 0), (9, 2))),
        ("100f", (10, 3), Code(Target(10, 0, "f"))),
        ("100a", (10, 3), None),
        ("90a@9.0", (10, 0), None),
        ("86 89@9.0", (8, 0), None),
    ],
)
def test_what_the_driver_takes_from_a_unit(tmp_path, unit, capability, taken):
    (found,) = fatbin.units(gpu_code.library(tmp_path / "a.so", gpu_code.unit(unit)))
    assert inventory.best_code(found.code, capability) == taken


def test_the_record_is_used_until_an_extension_is_replaced(package, tmp_path):
    package, record = shutil.copytree(package, tmp_path / "vllm"), tmp_path / "gpu-code.json"

    def failing():
        return [
            each[:3] for each in inventory.shortfalls(inventory.installed(package, record), (9, 0), (13, 0))
        ]

    assert failing() == [("_moe_C_stable_libtorch", 2, 4), ("_vllm_fa2_C", 1, 1)]
    record.write_text(json.dumps(inventory.scan(package)).replace('"units": 2', '"units": 7'))
    assert failing()[0] == ("_moe_C_stable_libtorch", 7, 9)
    gpu_code.library(package / "_moe_C_stable_libtorch.abi3.so", gpu_code.unit("90") * 200)
    assert failing() == [("_vllm_fa2_C", 1, 1)]


def test_a_builds_summary_names_the_gpus_that_need_a_newer_driver(package):
    code = inventory.parse(inventory.scan(package))
    (line,) = newer_drivers(code, wanted_gpus("a100,h100,rtx5090"))
    assert "compute capability 9.0, 12.0, some of vLLM's kernels need R595 or newer" in line
    assert newer_drivers(code, wanted_gpus("a100,l40s")) == []
