"""cuBLAS and NCCL above torch's pins, in a release's locks and an image file's, with the real uv."""

import json
import shutil

import pytest

from support import fake_vllm
from support.fake_vllm import RELEASE, pointed_at, pointed_at_a_copy
from support.projects import write_image_file
from support.wheels import make_wheel
from vllm_images.image_file import model
from vllm_images.image_file.lock import lock_file
from vllm_images.lock import libraries, lock_release
from vllm_images.lock.store import contents
from vllm_images.lock.tree import DOCKERFILE, Tree
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.libraries import faulty_range, is_raised
from vllm_tools.spec.requirements import read_lock

CUBLAS, NCCL = "nvidia-cublas", "nvidia-nccl-cu13"
TORCHS_PINS, RAISED = ("13.1.1.3", "2.30.7"), ("13.8.2.12", "2.31.2")


def make_torch(index, version, toolkit, cublas, nccl):
    make_wheel(index, "cuda-toolkit", toolkit, requires=[f'{CUBLAS}=={cublas}.*; extra == "cublas"'])
    needs = [f"cuda-toolkit[cublas]=={toolkit}", f"{NCCL}=={nccl}", "triton"]
    make_wheel(index, "torch", version, requires=needs)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")
    (index := root / "index").mkdir()
    fake_vllm.populate(index)
    fake_vllm.make_sdist(index, "vllm", RELEASE, fake_vllm.FILES | {DOCKERFILE: "ARG NCCL_VERSION=2.31.2\n"})
    make_torch(index, "2.0", "13.0", *TORCHS_PINS)
    for version in ("13.1.1.3", "13.8.2.12", "13.10.1.6", "13.11.0.59"):
        make_wheel(index, CUBLAS, version)
    for version in ("2.30.7", "2.31.2", "2.32.3", "2.32.7"):
        make_wheel(index, NCCL, version)
    with pointed_at(root) as locks:
        lock_release(RELEASE)
    return locks


@pytest.fixture
def locks(stock, tmp_path):
    with pointed_at_a_copy(stock, tmp_path) as locks:
        yield locks


def locked(folder, variant="cuda", arch="x86_64"):
    pins = read_lock(folder / variant / "runtime.txt", arch)
    return pins[CUBLAS].version, pins[NCCL].version


def lock_team(tmp_path, **keys):
    write_image_file(tmp_path / "team", release=RELEASE, device="cuda", **keys)
    file = model.read(tmp_path / "team" / model.NAME)
    lock_file(file)
    return file.lock / RELEASE


def overrides(folder):
    record = json.loads((folder / "cuda/vllm-image.json").read_text())
    return {name: each["ranges"] for name, each in record["overrides"].items()}


def test_cuda_gets_the_fixed_cublas_and_the_releases_nccl_and_cpu_keeps_torchs_pins(stock):
    assert locked(stock) == locked(stock, arch="aarch64") == RAISED
    assert locked(stock, "cpu-pypi") == TORCHS_PINS


def test_the_versions_follow_the_dockerfile_and_not_the_newest_on_the_index(locks, tmp_path):
    source = tmp_path / "vllm"
    for name, text in {
        "requirements/common.txt": fake_vllm.FILES["requirements/common.txt"],
        DOCKERFILE: "ARG CUBLAS_VERSION=13.10.1.6\nARG NCCL_VERSION=2.32.3\n",
    }.items():
        (source / name).parent.mkdir(parents=True)
        (source / name).write_text(text, "utf-8-sig", newline="\r\n")
    lock_release(RELEASE, source=source, device="cuda", upgrade_all=True)
    assert locked(locks) == ("13.10.1.6", "2.32.3")


def test_an_upgrade_by_name_stays_and_cannot_go_below_the_fix(locks):
    lock_release(RELEASE, [CUBLAS], device="cuda")
    upgraded = contents(locks)
    assert locked(locks) == ("13.11.0.59", "2.31.2")
    with pytest.raises(ToolError, match="Blackwell"):
        lock_release(RELEASE, [f"{CUBLAS}==13.1.1.3"], device="cuda")
    lock_release(RELEASE, device="cuda")
    assert contents(locks) == upgraded


def test_an_image_file_keeps_them_and_locks_to_the_same_bytes(locks, tmp_path):
    folder = lock_team(tmp_path, packages=["plots"])
    first = contents(folder)
    assert (locked(folder), overrides(folder)) == (RAISED, {})
    assert contents(lock_team(tmp_path, packages=["plots"])) == first


def test_locks_with_torchs_pins_get_the_fix_when_they_are_locked_again(stock, locks, tmp_path):
    shutil.rmtree(locks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries, "raised", lambda *_: {})
        lock_release(RELEASE, device="cuda")
        assert locked(locks) == locked(lock_team(tmp_path)) == TORCHS_PINS
    assert locked(lock_team(tmp_path)) == RAISED
    lock_release(RELEASE, device="cuda")
    assert contents(locks / "cuda") == contents(stock / "cuda")


def test_a_torch_that_pins_a_newer_library_keeps_its_pin(locks, tmp_path):
    make_torch(tmp_path / "index", "3.0", "13.5", "13.10.1.6", "2.30.7")
    folder = lock_team(tmp_path, overrides=["torch==3.0"], unprotect=["torch"])
    assert locked(folder) == ("13.10.1.6", "2.31.2")


def test_the_range_of_any_other_package_still_holds(locks, tmp_path):
    make_wheel(tmp_path / "index", "experts", "1", requires=[f"{NCCL}==2.32.3"])
    with pytest.raises(ToolError, match="cannot all be installed"):
        lock_team(tmp_path, packages=["experts"])
    assert locked(lock_team(tmp_path, packages=["experts"], unprotect=[NCCL])) == ("13.8.2.12", "2.32.3")


def test_an_override_lists_the_ranges_under_the_extras_in_use(locks, tmp_path):
    needs = ['kit[old]; extra == "all"', 'plots<2; extra == "old"', 'plots<1.5; extra == "unused"']
    make_wheel(tmp_path / "index", "kit", "1", requires=needs)
    make_wheel(tmp_path / "index", "app", "1", requires=['kit[all]; extra == "full"'])
    make_wheel(tmp_path / "index", "plots", "2")
    wanted = [f"{CUBLAS}==13.10.1.6", "plots==2"]
    assert overrides(lock_team(tmp_path, packages=["app[full]"], overrides=wanted, unprotect=[CUBLAS])) == {
        CUBLAS: [f"cuda-toolkit[cublas] 13.0 needs {CUBLAS}==13.1.1.3.*"],
        "plots": ["kit[old] 1 needs plots<2"],
    }


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ('# ARG NCCL_VERSION=1\nARG NCCL_VERSION\narg OTHER=1 NCCL_VERSION="2.3"', "2.3"),
        ("ARG NCCL_VERSION=\nARG OLD_NCCL_VERSION=1\n", ""),
        ("", ""),
    ],
)
def test_reading_a_default_from_the_dockerfile(text, version):
    assert Tree({DOCKERFILE: text.encode()}).docker_version("NCCL_VERSION") == version


def test_a_default_that_is_no_version_is_refused():
    with pytest.raises(ToolError, match="NCCL_VERSION"):
        Tree({DOCKERFILE: b"ARG NCCL_VERSION=${LATEST}"}).docker_version("NCCL_VERSION")


def test_the_ends_of_the_faulty_ranges():
    assert {faulty_range(each) for each in ("12.8.3.14", "13.1.1.3", "13.6.2.16")} == {">=12.8.3,<13.6.3"}
    assert {faulty_range(each) for each in ("13.7.0.10rc1", "13.8.1.7")} == {">=13.7,<13.8.2"}
    assert not any(map(faulty_range, ("12.6.4.1", "13.6.3", "13.8.2.12", "13.10.0.20")))


def test_only_a_range_that_ends_below_the_library_is_unmet_on_purpose():
    assert all(
        is_raised(NCCL, "2.31.2", each, "cuda") for each in ("==2.30.7", "==2.30.*", ">2,<2.31", "~=2.30.1")
    )
    assert not any(
        is_raised(NCCL, "2.31.2", each, "cuda") for each in ("", "==2.32.3", ">=2.32,<3", "~=2.30")
    )
    assert not is_raised(NCCL, "2.31.2", "==2.30.7", "cpu")
    assert not is_raised("nvidia-cufft", "2.31.2", "==2.30.7", "cuda")
