"""Where caches go, and what is cleared from them after a kill."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.launcher import APPTAINER, machine
from vllm_tools.image.start import caches, recovery
from vllm_tools.image.start.main import link_missing

HOME = {"HOME": "/home/vllm"}
CPU = "vendor_id : GenuineIntel\ncpu family : 6\nmodel : 85\ncpu MHz : 2000\nflags : sse avx2\n\n"


def test_everything_goes_under_the_cache_folder(tmp_path):
    added = caches.variables(HOME, 12345, machine(tmp_path))
    assert added.pop("USER")
    assert added["HF_HOME"] == "/cache/huggingface"
    assert all(path.startswith("/cache/") for path in added.values())
    assert all(added[name].startswith("/cache/user-12345/cpu-") for name in caches.PRIVATE_FOLDERS)


def test_a_user_with_a_name_keeps_it(tmp_path):
    system = machine(tmp_path, {"/etc/passwd": "student:x:12345:100::/home/student:/bin/sh\n"})
    assert "USER" not in caches.variables(HOME, 12345, system)


@pytest.mark.parametrize(
    ("environ", "tmp", "expected"),
    [
        ({"TMPDIR": "/" + "a" * 69}, "/tmp/file", None),
        ({"TMPDIR": "/" + "a" * 70}, "/tmp/file", "/tmp"),
        ({"TMP": "/" + "é" * 35}, "/tmp/file", "/tmp"),
        ({"TMPDIR": "/" + "a" * 70}, "/tmp", "/dev/shm"),
        ({"TMPDIR": "/" + "a" * 70, "VLLM_RPC_BASE_PATH": "/mine"}, "/tmp/file", None),
    ],
)
def test_sockets_leave_a_temporary_folder_that_is_too_long(tmp_path, environ, tmp, expected):
    added = caches.variables(HOME | environ, 2000, machine(tmp_path, {tmp: ""}))
    assert added.get("VLLM_RPC_BASE_PATH") == expected
    assert "TMPDIR" not in added


def test_a_child_process_changes_nothing(tmp_path):
    system = machine(tmp_path)
    assert caches.variables(HOME | caches.variables(HOME, 2000, system), 2000, system) == {}


def test_the_users_own_variables_win(tmp_path):
    own = {"HF_HOME": "/data", "TRITON_CACHE_DIR": "/t", "HOME": "/h"}
    assert not own.keys() & caches.variables(own, 2000, machine(tmp_path)).keys()
    added = caches.variables(HOME | {"XDG_CACHE_HOME": str(tmp_path)}, 2000, machine(tmp_path))
    assert added["HF_HOME"] == f"{tmp_path}/huggingface"
    assert added["VLLM_CACHE_ROOT"].startswith(f"{tmp_path}/user-2000/cpu-")


@pytest.mark.parametrize(
    ("old", "new", "shared"),
    [
        ("2000", "3100", True),
        ("85", "106", True),
        ("avx2", "avx2 md_clear", True),
        ("avx2", "avx2 avx512f", False),
    ],
)
def test_compiled_code_is_keyed_by_the_instruction_sets(tmp_path, old, new, shared):
    first = caches.variables(HOME, 2000, machine(tmp_path, {"/proc/cpuinfo": CPU}))
    second = caches.variables(HOME, 2000, machine(tmp_path, {"/proc/cpuinfo": CPU.replace(old, new)}))
    assert {first[name] == second[name] for name in caches.PRIVATE_FOLDERS} == {shared}
    assert first["HF_HOME"] == second["HF_HOME"]


@pytest.mark.parametrize(("home", "uid"), [("/home/vllm", 2000), ("/home/vllm", 0), ("/root", 0)])
@pytest.mark.parametrize("below", ["", "/.cache", "/.cache/huggingface", "/.cache/huggingface/hub/models--a"])
def test_a_mounted_model_cache_is_used(tmp_path, home, uid, below):
    added = caches.variables(HOME, uid, machine(tmp_path, mounts=[home + below]))
    assert added["HF_HOME"] == f"{home}/.cache/huggingface"


def test_a_model_cache_that_a_derived_image_holds_is_used(tmp_path):
    system = machine(tmp_path, {"/root/.cache/huggingface/hub/version.txt": ""})
    assert caches.variables({"HOME": "/root"}, 0, system)["HF_HOME"] == "/root/.cache/huggingface"


@pytest.mark.parametrize(("bound", "models"), [([], "/users/a/.cache"), (["/cache"], "/cache")])
def test_a_bound_cache_folder_wins_over_the_home_that_apptainer_mounts(tmp_path, bound, models):
    system = machine(tmp_path, mounts=["/users/a", *bound])
    assert caches.variables(APPTAINER | {"HOME": "/users/a"}, 5, system)["HF_HOME"] == f"{models}/huggingface"


def test_a_home_that_holds_files_stays(tmp_path):
    assert "HOME" not in caches.variables(HOME, 2000, machine(tmp_path, {"/home/vllm/.aws/config": ""}))


def test_an_image_built_for_root_keeps_its_home_and_uses_the_cache_folder(tmp_path):
    added = caches.variables({"HOME": "/root"}, 0, machine(tmp_path, {"/root/.bashrc": ""}))
    assert "HOME" not in added
    assert all(path.startswith("/cache/") for path in added.values())


def test_another_user_of_an_image_built_for_root_gets_a_home(tmp_path):
    system = machine(tmp_path, mounts=["/home/vllm/.cache/huggingface"])
    added = caches.variables({"HOME": "/root"}, 2000, system)
    assert (added["HOME"], added["HF_HOME"]) == ("/cache/user-2000", "/home/vllm/.cache/huggingface")


@pytest.fixture
def compiled(tmp_path):
    """A cache folder with one whole library and one that was cut off."""
    whole = tmp_path / "whole.so"
    subprocess.run(["gcc", "-shared", "-xc", "-o", whole, "-"], input=b"int f;", check=True)
    (tmp_path / "cut.so").write_bytes(whole.read_bytes()[:-1])
    return tmp_path


def test_only_unfinished_files_are_removed(compiled):
    unfinished = {"empty.so": b"", "headless.so": bytes(999), "a.gch": b"gpcW", "vllm_compile_cache.py": b""}
    for name, content in (unfinished | {"b.gch": b"gpch+014", "other.lock": b""}).items():
        (compiled / name).write_bytes(content)
    removed = recovery.claim(str(compiled), [str(compiled)])
    assert {Path(path).name for path in removed} == {"cut.so", *unfinished}
    assert set(os.listdir(compiled)) == {"whole.so", "b.gch", "other.lock", "servers.lock"}


def test_a_file_that_another_server_may_be_writing_stays(compiled):
    recovery.claim(str(compiled), [])
    assert recovery.claim(str(compiled), [str(compiled)]) == []
    os.utime(compiled / "cut.so", (0, 0))
    assert recovery.claim(str(compiled), [str(compiled)]) == [str(compiled / "cut.so")]


def test_the_hook_leaves_only_variables_behind():
    hook = Path(caches.__file__).with_name("sitecustomize.py")
    code = (
        "import os, runpy, sys; path = sys.path[:]; runpy.run_path(sys.argv[1]);"
        "print(os.environ['HF_HOME'], path == sys.path, 'vllm_tools' in sys.modules)"
    )
    environ = {"XDG_CACHE_HOME": "/data"}
    output = subprocess.check_output([sys.executable, "-ISc", code, hook], env=environ, text=True)
    assert output.split() == ["/data/huggingface", "True", "False"]


def test_shipped_answers_are_linked_beside_those_that_vllm_wrote(tmp_path):
    shipped, cache = tmp_path / "shipped", tmp_path / "cache"
    for path in (shipped / "a.json", shipped / "b.json", cache / "b.json"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.parent.name)
    for _ in range(2):
        link_missing(str(shipped), str(cache))
    assert {path.name: path.read_text() for path in cache.iterdir()} == {
        "a.json": "shipped",
        "b.json": "cache",
    }


@pytest.mark.parametrize(("value", "expected"), [("1", "False"), ("0", "True")])
def test_the_hook_can_be_switched_off(value, expected):
    hook = Path(caches.__file__).with_name("sitecustomize.py")
    code = "import os, runpy, sys; runpy.run_path(sys.argv[1]); print('HF_HOME' in os.environ)"
    environ = {"SKIP_SITECUSTOMIZE": value}
    assert (
        subprocess.check_output([sys.executable, "-ISc", code, hook], env=environ).decode().strip()
        == expected
    )
