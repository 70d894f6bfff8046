"""What the Dockerfiles rely on in the committed locks."""

import json
import re
from functools import cache

import pytest

from vllm_images import paths
from vllm_images.lock import inputs
from vllm_images.lock.model import ALL_GROUPS, GROUPS, ON_TOP, exact_pins, versions
from vllm_tools.spec import libraries, requirements
from vllm_tools.spec.devices import RELEASE, RELEASE_WITHOUT_TRITON_CPU, TORCH_FAMILY, VARIANTS

ROOT = paths.CONTEXT / "requirements"
RELEASES = sorted(file.parent.name for file in ROOT.glob("*/release.json"))
LINE = re.compile(
    r'[a-z0-9-]+==[\w.+!]+( ; platform_machine == "\w+")? \\'
    r"|    --hash=sha256:[0-9a-f]{64}( \\)?|    # via [\w\[\], -]+|# [^/]*"
)
each_release = pytest.mark.parametrize("release", RELEASES)
each_image = pytest.mark.parametrize(
    ("release", "row", "arch"),
    [(v, row.name, arch) for v in RELEASES for row in VARIANTS for arch in row.arches],
)


@cache
def entries(release, row, group):
    return requirements.read({"lock": (ROOT / release / row / f"{group}.txt").read_bytes()}, "lock")


def groups_of(row):
    """Every file that a variant must have."""
    return [*GROUPS, *(group for group, extra in ON_TOP.items() if row.partition("-")[0] in extra.devices)]


@cache
def pins(release, row, arch, *groups):
    return exact_pins([e for group in groups or groups_of(row) for e in entries(release, row, group)], arch)


def record(release):
    return json.loads((ROOT / release / "release.json").read_text())


def gpu_stack(release, row):
    found = versions(pins(release, row, "x86_64", "runtime"))
    stack = (n for n in found if n == "torch" or n.startswith(("cuda-toolkit", "cuda-bindings", "nvidia-")))
    return {(name, found[name]) for name in stack if not libraries.is_overridden(name)}


@each_release
def test_files_hold_only_hashed_pins_and_comments(release):
    for row in VARIANTS:
        for group in groups_of(row.name):
            lines = (ROOT / release / row.name / f"{group}.txt").read_text().splitlines()
            assert [line for line in lines if not LINE.fullmatch(line)] == []
            assert all(entry.hashes for entry in entries(release, row.name, group))


@each_image
def test_a_row_has_one_version_of_each_package_and_no_file_repeats_its_bases(release, row, arch):
    for group in groups_of(row):
        bases = ALL_GROUPS[group]
        own = pins(release, row, arch, group)
        assert own
        assert len(own) == sum(entry.applies_to(arch) for entry in entries(release, row, group))
        assert versions(own).items() <= versions(pins(release, row, arch)).items()
        assert not [name for base in bases for name in own if name in pins(release, row, arch, base)]


@each_image
def test_what_is_left_out_is_absent_and_has_its_reason(release, row, arch):
    device = row.partition("-")[0]
    assert "vllm" not in pins(release, row, arch)
    for rule in inputs.left_out(release):
        if rule.applies_to(device, arch):
            assert record(release)["left_out"][row][rule.name] == rule.reason
            assert {group for group in groups_of(row) if rule.name in pins(release, row, arch, group)} <= {
                *rule.kept_in
            }


@each_image
def test_the_torch_family_is_one_build(release, row, arch):
    runtime = pins(release, row, arch, "runtime")
    local = {runtime[name].version.partition("+")[2] for name in TORCH_FAMILY}
    assert local == {"cpu" if row == "cpu-upstream" else ""}


@each_release
def test_the_cpu_rows_differ_only_in_what_torch_brings(release):
    pypi, upstream = (versions(pins(release, row, "x86_64")) for row in ("cpu-pypi", "cpu-upstream"))
    assert upstream.items() <= pypi.items()
    assert pypi.keys() - upstream.keys() == {n for n in pypi if n.startswith(("cuda-", "nvidia-"))}
    assert "triton" in pins(release, "cpu-upstream", "x86_64", "test")


@each_release
def test_cpu_and_cuda_images_have_one_torch_and_differ_in_no_other_nvidia_library(release):
    assert gpu_stack(release, "cpu-pypi") <= gpu_stack(release, "cuda")


def test_so_do_the_two_default_images():
    assert gpu_stack(RELEASE_WITHOUT_TRITON_CPU, "cpu-pypi") <= gpu_stack(RELEASE, "cuda")


@each_release
@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_a_cuda_lock_has_the_fixed_cublas(release, arch):
    assert not libraries.faulty_range(pins(release, "cuda", arch, "runtime")["nvidia-cublas"].version)


@pytest.mark.parametrize(("release", "nccl"), [("0.35.0", "2.31.2"), ("0.36.0", "2.32.3")])
def test_a_cuda_lock_has_the_nccl_of_vllms_image(release, nccl):
    assert pins(release, "cuda", "x86_64", "runtime")["nvidia-nccl-cu13"].version == nccl


@each_release
def test_the_cuda_compiler_matches_the_runtime_headers(release):
    runtime = pins(release, "cuda", "x86_64", "runtime")
    parts = ("nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-cuda-nvcc", "nvidia-cuda-runtime", "nvidia-nvvm")
    assert len({tuple(runtime[name].version.split(".")[:2]) for name in parts}) == 1


@each_release
def test_triton_cpu(release):
    triton = record(release)["triton_cpu"]
    assert triton["required"] is (release != RELEASE_WITHOUT_TRITON_CPU)
    assert re.fullmatch("[0-9a-f]{64}", triton["sha256"])


@pytest.mark.parametrize(
    ("release", "expected"),
    [("0.33.0", ["1.5.0", "0.5.6", "0.3.12"]), ("0.35.0", ["1.5.2", "0.5.7.post1", "0.3.14"])],
)
def test_the_connectors_have_the_versions_that_vllm_names(release, expected):
    locked = versions(pins(release, "cuda", "x86_64"))
    assert [locked[name] for name in ("nixl-cu13", "lmcache", "mooncake-transfer-engine-cuda13")] == expected
