"""`lock` from end to end, with the real uv against a miniature vLLM on a loopback index."""

import hashlib
import json
import shutil

import pytest

from support import fake_vllm
from support.fake_vllm import RELEASE, pointed_at, pointed_at_a_copy
from support.wheels import make_wheel
from vllm_images import paths
from vllm_images.lock import lock_release
from vllm_images.lock.model import exact_pins
from vllm_images.lock.store import contents
from vllm_tools.spec import requirements
from vllm_tools.spec.errors import ToolError


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("lock")
    (root / "index").mkdir()
    fake_vllm.populate(root / "index")
    with pointed_at(root) as locks:
        lock_release(RELEASE)
    return locks


@pytest.fixture
def locks(first, tmp_path):
    with pointed_at_a_copy(first, tmp_path) as locks:
        yield locks


def pins(locks, name, arch="x86_64"):
    return exact_pins(requirements.read(contents(locks), name), arch)


def digests(folder, pattern):
    return {hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.glob(pattern)}


def test_test_requirements_shape_the_runtime_and_upstream_pins_are_only_preferences(first):
    runtime = pins(first, "cuda/runtime.txt")
    assert runtime["web"].version == "2"
    assert runtime["codec"].version == "1"


def test_each_file_holds_what_its_bases_lack(first):
    assert set(pins(first, "cuda/test.txt")) == {"decord", "evals", "plots", "science", "wheel", "words"}
    assert set(pins(first, "cuda/dev.txt")) == {"pre-commit"}
    assert set(pins(first, "cuda/extra-audio.txt")) == {"sound"}
    assert set(pins(first, "cuda/extra-bench.txt")) == {"plots"}
    assert "decord" not in pins(first, "cuda/test.txt", "aarch64")
    assert "    # via grammar, torch\n" in (first / "cuda/runtime.txt").read_text()


def test_cpu_rows_pin_generic_triton_in_the_test_file_alone(first):
    holding = {name for name, data in contents(first).items() if b"\ntriton==" in data}
    assert holding == {"cuda/runtime.txt", "cpu-pypi/test.txt", "cpu-upstream/test.txt"}


def test_cpu_torch_has_no_gpu_dependencies_and_takes_hashes_from_the_next_release(first):
    upstream, pypi = pins(first, "cpu-upstream/runtime.txt"), pins(first, "cpu-pypi/runtime.txt")
    assert pypi.keys() - upstream.keys() == {"nvidia-blas"}
    for name in fake_vllm.FAMILY:
        assert (upstream[name].version, upstream[name].hashes) == ("2.0+cpu", {fake_vllm.CPU_HASH})
        assert pypi[name].version == "2.0"


def test_only_installable_files_are_hashed_and_a_version_with_wheels_wins(first):
    index, test = first.parents[1] / "index", pins(first, "cuda/test.txt")
    assert test["science"].hashes == digests(index, "science-2-cp313-cp313-manylinux*")
    assert test["words"].hashes == digests(index, "words-1.tar.gz")


def test_release_record(first):
    record = json.loads((first / "release.json").read_text())
    assert {record["sdist"]["sha256"]} == digests(first.parents[1] / "index", "vllm-1.0.0.tar.gz")
    assert list(record["wheels"]) == ["x86_64"]
    assert record["triton_cpu"] == {
        "version": "3.8.0+cpu",
        "url": fake_vllm.TRITON_URL,
        "sha256": None,
        "required": False,
    }
    assert "triton" in record["left_out"]["cpu-pypi"]
    assert "triton" not in record["left_out"]["cuda"]


def test_no_output_names_the_index_its_login_or_a_folder(first):
    everything = b"".join(contents(first).values()).decode()
    assert not [word for word in ("127.0.0.1", "secret", str(first.parent), ".in") if word in everything]


def test_an_installed_command_starts_from_the_shipped_locks_and_ignores_newer_files(
    first, locks, tmp_path, monkeypatch
):
    shipped = tmp_path / "context/requirements"
    shutil.copytree(paths.CONTEXT / "requirements/inputs", shipped / "inputs")
    locks.rename(shipped / RELEASE)
    monkeypatch.setattr(paths, "CONTEXT", shipped.parent)
    make_wheel(tmp_path / "index", "plots", "2")
    make_wheel(tmp_path / "index", "sound", "1", tag="cp313-cp313-manylinux_2_28_x86_64")
    lock_release(f"v{RELEASE}")
    assert contents(locks) == contents(first)


def test_upgrade_moves_only_the_named_pins(first, locks, tmp_path, capsys):
    make_wheel(tmp_path / "index", "plots", "2")
    lock_release(RELEASE, ["Codec", "web==1"])
    moved = [line for line in capsys.readouterr().err.splitlines() if " -> " in line]
    rows = "(cpu-pypi, cpu-upstream, cuda)"
    assert moved == [f"codec: 1 -> 2 {rows}", f"web: 2 -> 1 {rows}"]
    assert pins(locks, "cpu-upstream/runtime.txt", "aarch64")["codec"].version == "2"
    assert contents(locks)["cuda/test.txt"] == contents(first)["cuda/test.txt"]


def test_a_checkout_saved_on_windows_is_laid_over_the_release(locks, tmp_path):
    source = tmp_path / "my vllm"
    (source / "requirements").mkdir(parents=True)
    common = fake_vllm.FILES["requirements/common.txt"] + "sound"
    (source / "requirements/common.txt").write_text(common, "utf-8-sig", newline="\r\n")
    lock_release(RELEASE, source=source)
    assert "sound" in pins(locks, "cpu-pypi/runtime.txt")
    assert not pins(locks, "cpu-pypi/extra-audio.txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1.0.1"], r"no vLLM release '1.0.1'.\nFix: .* 1.0.0, 1.1.0"),
        (["../1.0.0"], "no vLLM release"),
        ([RELEASE, ["codek"]], "codek is not in the locks.*\n.*Did you mean codec"),
        (
            [RELEASE, ["web==4"]],
            r"(?s)cannot move to 4.*vLLM's requirements/common.txt, line 3, allows web<4",
        ),
        ([RELEASE, ["torchcodec"]], "(?s)torchcodec stays at 2.0.*unprotect"),
        ([RELEASE, ["codec==7"]], "(?s)cannot all be met.*codec==7"),
        ([RELEASE, ["web=2"]], "cannot read 'web=2'"),
        ([RELEASE, ["web @ https://example.com/web.whl"]], "cannot read"),
        ([RELEASE, [], paths.CONTEXT / "tests"], "not a vLLM source tree"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(first, locks, arguments, message):
    with pytest.raises(ToolError, match=message):
        lock_release(*arguments)
    assert contents(locks.parent) == contents(first.parent)


def test_a_file_swapped_on_the_index_is_not_locked_silently(first, locks, tmp_path):
    make_wheel(tmp_path / "index", "plots", "1", {"plots.py": "changed"})
    with pytest.raises(ToolError, match="--upgrade-package plots==1"):
        lock_release(RELEASE)
    assert contents(locks) == contents(first)


def test_a_folder_that_cannot_be_written_is_explained(locks, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_IMAGES_LOCKS", str(locks / "release.json" / "below a file"))
    with pytest.raises(ToolError, match="Not a directory"):
        lock_release(RELEASE)


def test_a_test_requirement_gives_way_to_an_upgrade_and_it_stays_so(locks, capsys):
    lock_release(RELEASE, ["web"])
    said = capsys.readouterr().err
    assert "web: 2 -> 3" in said
    assert "requirements/common.txt, line 3, allows web<4" in said
    assert "test requirements give way for: web" in said
    upgraded = contents(locks)
    lock_release(RELEASE)
    assert contents(locks) == upgraded


def test_the_range_of_a_test_package_gives_way_too(locks, tmp_path):
    index = tmp_path / "index"
    make_wheel(index, "evals", "2", requires=["codec<2"])
    lock_release(RELEASE, ["evals"], device="cuda")
    lock_release(RELEASE, ["codec"], device="cuda")
    assert pins(locks, "cuda/runtime.txt")["codec"].version == "2"
    assert pins(locks, "cuda/test.txt")["evals"].version == "2"
    upgraded = contents(locks)
    lock_release(RELEASE, device="cuda")
    assert contents(locks) == upgraded


def test_a_pin_that_another_package_holds_is_an_error(locks, tmp_path):
    make_wheel(tmp_path / "index", "grammar", "2", requires=["codec<2"])
    lock_release(RELEASE, ["grammar"], device="cuda")
    with pytest.raises(ToolError, match="codec stays at 1, and cannot move to 2") as caught:
        lock_release(RELEASE, ["codec"], device="cuda")
    assert "--upgrade-package codec==2 allows" in caught.value.cause
    lock_release(RELEASE, ["codec==2"], device="cuda")
    assert pins(locks, "cuda/runtime.txt")["grammar"].version == "1"


def test_upgrading_all_of_one_device_leaves_the_other(first, locks, tmp_path):
    make_wheel(tmp_path / "index", "plots", "2")
    lock_release(RELEASE, device="cuda", upgrade_all=True)
    found = pins(locks, "cuda/runtime.txt") | pins(locks, "cuda/test.txt")
    assert [found[name].version for name in ("codec", "web", "plots", "torch")] == ["2", "3", "2", "2.0"]
    changed = {name for name, data in contents(locks).items() if data != contents(first)[name]}
    assert {name.partition("/")[0] for name in changed} == {"cuda", "release.json"}


def test_a_variant_that_cannot_be_locked_does_not_block_the_others(locks, tmp_path, capsys):
    old = {
        "requirements/test/cpu.txt": "",
        "requirements/cpu.txt": "-r common.txt\ntorch==2.0",
        "vllm/platforms/cpu.py": "",
    }
    fake_vllm.make_sdist(tmp_path / "index", "vllm", "0.9.0", fake_vllm.FILES | old)
    lock_release("0.9.0")
    assert "cpu-upstream is not locked" in capsys.readouterr().err
    assert {path.name for path in (locks.parent / "0.9.0").iterdir()} == {"cpu-pypi", "cuda", "release.json"}
    assert json.loads((locks.parent / "0.9.0/release.json").read_text())["triton_cpu"]["required"] is False
