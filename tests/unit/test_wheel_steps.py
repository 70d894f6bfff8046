"""Preparing vLLM's source, and writing and slimming wheels."""

import zipfile

import pytest
from packaging.requirements import Requirement

from support.wheels import make_wheel
from vllm_tools.common.record import Record, row_for
from vllm_tools.common.slim import slim
from vllm_tools.common.wheel import tree
from vllm_tools.common.wheel.archive import requires_dist, write_wheel
from vllm_tools.common.wheel.assemble import new_metadata
from vllm_tools.common.wheel.requirements import check_lock_meets, link_to_torch, source_requirements
from vllm_tools.spec.errors import ToolError
from vllm_tools.steps.install import mend_arm_tag

TRITON_URL = "https://example.com/triton-3.8.0+cpu-cp312-abi3-manylinux_2_28_x86_64.whl"
PATCH = "--- a/vllm/a.py\n+++ b/vllm/a.py\n@@ -1,2 +1,2 @@\n # café\n-x = 1\n+x = 2\n"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def members(requirement):
    metadata = f"Name: a\nVersion: 1\nRequires-Dist: {requirement}\n".encode()
    return {"a/b.py": lambda: b"pass", "a-1.dist-info/METADATA": lambda: metadata}


def test_a_wheel_with_a_url_dependency_is_never_written(tmp_path):
    with pytest.raises(ToolError, match="triton_kernels by URL"):
        write_wheel(
            tmp_path / "a.whl", "a-1.dist-info", members("triton_kernels @ git+https://example.com/t")
        )
    assert not (tmp_path / "a.whl").exists()


def test_the_same_files_give_the_same_wheel(tmp_path):
    write_wheel(tmp_path / "one.whl", "a-1.dist-info", members("six"))
    write_wheel(tmp_path / "two.whl", "a-1.dist-info", dict(reversed(members("six").items())))
    assert (tmp_path / "one.whl").read_bytes() == (tmp_path / "two.whl").read_bytes()


def test_metadata_names_the_linked_torch_and_a_triton_version(tmp_path):
    cpu = f"-r common.txt\ntorch==2.14.0+cpu\ntriton @ {TRITON_URL} ; platform_machine == 'x86_64'  # why\n"
    write(
        tmp_path,
        {"requirements/cpu.txt": cpu, "requirements/common.txt": "\ufeffsix\r\n--extra-index-url x\r\n"},
    )
    old = b'Name: vllm\nVersion: 1\nRequires-Dist: nvtx\nRequires-Dist: av; extra == "audio"\n\nAbout\n\nvLLM'
    new = new_metadata(old, "1+cpu", link_to_torch(source_requirements(tmp_path, "cpu"), "2.14.0"))
    expected = ["torch==2.14.0", "six", 'triton~=3.8.0; platform_machine == "x86_64"', 'av; extra == "audio"']
    assert list(map(str, requires_dist(new))) == expected
    assert b"\nVersion: 1+cpu\n" in new
    assert new.endswith(b"\n\nAbout\n\nvLLM")


@pytest.mark.parametrize(
    ("line", "message"),
    [("triton_kernels @ git+https://example.com/triton", "by URL"), ("not a requirement", "line 1")],
)
def test_a_sources_bad_requirement_is_refused(tmp_path, line, message):
    with pytest.raises(ToolError, match=message):
        source_requirements(write(tmp_path, {"requirements/cuda.txt": line}), "cuda")


def test_requirements_that_the_lock_does_not_meet_are_listed():
    plan = {
        "arch": "x86_64",
        "release": "1",
        "left_out": {"triton": ""},
        "runtime": {"torch": "2.14.0", "six": "1"},
    }
    met = ["torch==2.14.0+cpu", "triton", "mac-only; sys_platform == 'darwin'"]
    with pytest.raises(ToolError) as refusal:
        check_lock_meets(list(map(Requirement, [*met, "six>=2", "New_Thing"])), plan)
    assert refusal.value.cause.endswith("requirements: six>=2 (locked: 1), new-thing (locked: none)")


@pytest.mark.parametrize(
    "saved",
    [
        PATCH.encode(),
        PATCH.rstrip().encode(),
        PATCH.replace("\n", "\r\n").encode("utf-8-sig"),
        PATCH.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_patch_applies_however_it_was_saved(tmp_path, saved):
    write(tmp_path, {"vllm/a.py": "# café\nx = 1\n"})
    (tmp_path / "fix.patch").write_bytes(saved)
    tree.apply_patch(tmp_path / "fix.patch", tmp_path)
    assert (tmp_path / "vllm/a.py").read_bytes() == "# café\nx = 2\n".encode()


@pytest.mark.parametrize("text", [PATCH, "", "not a patch", PATCH.replace("a.py", "gone.py")])
def test_a_patch_that_does_nothing_is_refused(tmp_path, text):
    write(tmp_path, {"vllm/a.py": "# café\nx = 2\n", "fix.patch": text})
    with pytest.raises(ToolError, match=r"fix\.patch does not apply"):
        tree.apply_patch(tmp_path / "fix.patch", tmp_path)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"", "it is empty"),
        (PATCH.replace("\n", "\r").encode(), "carriage return"),
        (f"\x1b[1m{PATCH}".encode(), "colour codes"),
        (PATCH.encode("utf-16")[:-1], "cut short"),
        (
            b"diff --git vllm/b.py vllm/b.py\nnew file mode 100644\n--- /dev/null\n+++ vllm/b.py\n@@ -0,0 +1 @@\n+y\n",
            "no a/ and b/",
        ),
        (
            b"diff --git a/vllm/c.bin b/vllm/c.bin\nnew file mode 100644\nindex 0000000..bdc955b\n"
            b"Binary files /dev/null and b/vllm/c.bin differ\n",
            "binary file",
        ),
    ],
)
def test_a_patch_in_an_unfit_form_is_refused_with_its_cause(tmp_path, saved, cause):
    write(tmp_path, {"vllm/a.py": "# café\nx = 1\n"})
    (tmp_path / "fix.patch").write_bytes(saved)
    with pytest.raises(ToolError, match=cause):
        tree.apply_patch(tmp_path / "fix.patch", tmp_path)


def test_a_used_windows_checkout_is_the_release(tmp_path):
    files = {"vllm/__init__.py": "a\nb\n", "csrc/cpu/x.cpp": "c\n", "vllm/build/keep.py": ""}
    litter = dict.fromkeys([".git/HEAD", "build/x.o", "vllm/_C.abi3.so", "vllm/__pycache__/a.pyc"], "")
    release = write(tmp_path / "release", files)
    checkout = write(
        tmp_path / "checkout", {name: text.replace("\n", "\r\n") for name, text in files.items()} | litter
    )
    tree.copy_source(checkout, tmp_path / "copy")
    copied = {str(p.relative_to(tmp_path / "copy")): p for p in (tmp_path / "copy").rglob("*") if p.is_file()}
    assert {name: path.read_bytes().decode() for name, path in copied.items()} == files
    assert tree.changed_files(release, checkout, tree.NATIVE) == []
    (checkout / "csrc/cpu/x.cpp").unlink()
    assert tree.changed_files(release, checkout, tree.NATIVE) == ["csrc/cpu/x.cpp"]


def test_a_folder_that_is_not_vllm_is_refused(tmp_path):
    with pytest.raises(ToolError, match="no vllm/__init__"):
        tree.check_is_vllm(tmp_path)


@pytest.mark.parametrize(
    ("path", "devices"),
    [
        ("csrc/cpu/a.cpp", ["cpu"]),
        ("csrc/a.cu", ["cuda"]),
        ("csrc/ops.h", ["cpu", "cuda"]),
        ("vllm/a.py", []),
    ],
)
def test_which_changes_need_a_compiler(path, devices):
    assert [device for device in ("cpu", "cuda") if tree.affects_kernels(path, device)] == devices


def test_slimming_removes_the_file_and_its_record_row(tmp_path):
    with zipfile.ZipFile(make_wheel(tmp_path, "a", "1", {"a/spare.so": "1", "a/needed.so": "2"})) as wheel:
        wheel.extractall(tmp_path)
    slim(Record(tmp_path / "a-1.dist-info"), [("remove", "a/spare*")])
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["needed.so"]
    assert [name for name in Record(tmp_path / "a-1.dist-info").rows if name.startswith("a/")] == [
        "a/needed.so"
    ]


def test_a_wheel_that_calls_arm_sbsa_is_installed_with_the_tag_that_installers_know(tmp_path):
    with zipfile.ZipFile(make_wheel(tmp_path, "a", "1", inner_tag="py3-none-manylinux2014_sbsa")) as wheel:
        wheel.extractall(tmp_path)
    mend_arm_tag(tmp_path / "a-1.dist-info")
    content = (tmp_path / (name := "a-1.dist-info/WHEEL")).read_bytes()
    assert content.endswith(b"Tag: py3-none-manylinux2014_aarch64\n")
    assert Record(tmp_path / "a-1.dist-info").rows[name] == row_for(name, content)


def new_file(path):
    return f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+y = 1\n"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("vllm/new.py", "no a/ and b/"),
        ("vllm/package/new.py", "in none of the tree's folders"),
        ("b/new.py", "in none of the tree's folders"),
        ("b/../new.py", "outside the tree"),
        ("/home/me/vllm/new.py", "outside the tree"),
    ],
)
def test_a_new_file_that_would_land_in_the_wrong_place_is_refused(tmp_path, path, cause):
    root = write(tmp_path / "tree", {"vllm/a.py": ""})
    with pytest.raises(ToolError, match=cause):
        tree.apply_patch(write(tmp_path, {"fix.patch": new_file(path)}) / "fix.patch", root)
    assert not list(tmp_path.rglob("new.py"))


@pytest.mark.parametrize(("before", "path"), [("", "vllm/package/new.py"), (PATCH, "new.py")])
def test_a_new_file_with_a_fitting_path_is_added(tmp_path, before, path):
    write(tmp_path, {"vllm/a.py": "# café\nx = 1\n", "fix.patch": before + new_file(f"b/{path}")})
    tree.apply_patch(tmp_path / "fix.patch", tmp_path)
    assert (tmp_path / path).read_text() == "y = 1\n"


@pytest.mark.parametrize("include", ["-r common.txt", "--requirement common.txt", "--requirement=common.txt"])
def test_every_form_of_include_is_followed(tmp_path, include):
    write(tmp_path, {"requirements/cpu.txt": include, "requirements/common.txt": "six"})
    assert list(map(str, source_requirements(tmp_path, "cpu"))) == ["six"]
