"""The key of the code, and the cache folders that follow from it. tests/docker/test_code_key.py has the layers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.launcher import machine
from vllm_tools.image.start import caches, code_caches, code_key

FILES = {
    "site/vllm/__init__.py": "",
    "site/vllm/rope.py": "#" * 100_000 + "\nBASE = 1",
    "site/vllm/configs/tuned.json": "1",
    "site/nvidia/cu13/include/deep/kernel.h": "1",
    "app/main.py": "1",
    "app/src/space/worker.py": "1",
    "app/mine-1.0.dist-info/entry_points.txt": "1",
    "my checkout/src/plugin/__init__.py": "1",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (0, 0))


@pytest.fixture
def key(tmp_path, monkeypatch):
    origin = {"url": (tmp_path / "my checkout").as_uri(), "dir_info": {"editable": True}}
    write(tmp_path, FILES | {"site/plugin-1.0.dist-info/direct_url.json": json.dumps(origin)})
    monkeypatch.setattr(code_key, "SITE", str(tmp_path / "site"))
    monkeypatch.setattr(code_key, "RECORD", str(tmp_path / "record.json"))
    monkeypatch.setattr(code_key, "_DEBIAN", str(tmp_path / "status"))
    system = machine(tmp_path / "machine")
    code_key.record([code_key.SITE], system)
    return lambda *first: code_key.compute([str(tmp_path / name) for name in (*first, "app", "site")], system)


def test_an_editable_install_in_an_environment_on_top_counts(key, tmp_path):
    origin = {"url": (tmp_path / "other").as_uri(), "dir_info": {"editable": True}}
    write(tmp_path, {"top/other-1.0.dist-info/direct_url.json": json.dumps(origin), "other/other.py": "1"})
    before = key("top")
    write(tmp_path, {"other/other.py": "2"})
    assert key("top") != before


@pytest.mark.parametrize("name", [*FILES, "site/new.pth", "site/new-1.0.dist-info/RECORD", "status"])
def test_an_edit_of_the_same_size_and_time_and_a_removal_each_give_another_key(key, tmp_path, name):
    before = key()
    write(tmp_path, {name: FILES.get(name, "")[:-1] + "2"})
    edited = key()
    (tmp_path / name).unlink()
    assert edited not in (before, key())
    assert (key() == before) == (name not in FILES)


def test_times_bytecode_data_and_folders_without_code_do_not_count(key, tmp_path):
    before = key()
    os.utime(tmp_path / "site/vllm/rope.py")
    others = (
        "site/vllm/__pycache__/rope.pyc",
        "app/server.log",
        "app/out/1.json",
        "app/.venv/a.py",
        "data/a.txt",
    )
    write(tmp_path, dict.fromkeys(others, "1"))
    (tmp_path / "app/loop").symlink_to(tmp_path / "app")
    (tmp_path / "app/broken.py").symlink_to("broken.py")
    os.mkfifo(tmp_path / "app/pipe.py")
    assert key("data", "missing") == before


def test_a_linked_package_and_an_archive_count(key, tmp_path):
    write(tmp_path, {"elsewhere/__init__.py": "1", "code.zip": "1"})
    before = key()
    (tmp_path / "app/linked").symlink_to(tmp_path / "elsewhere")
    assert len({before, key(), key("code.zip")}) == 3


def test_our_folders_move_with_the_key_and_the_users_own_stay(tmp_path):
    own = {"HOME": "/home/vllm", "TRITON_CACHE_DIR": "/mine/triton"}
    environ = own | caches.variables(own, 2000, machine(tmp_path))
    first = code_caches.variables(environ, "a")
    assert caches.PRIVATE_FOLDERS.keys() - first.keys() == {"TRITON_CACHE_DIR", "XDG_CACHE_HOME"}
    assert first["VLLM_CACHE_ROOT"] == environ["VLLM_CACHE_ROOT"].removesuffix("vllm") + "code-a/vllm"
    assert code_caches.variables(environ | first, "b") == code_caches.variables(environ, "b") != first


def test_old_folders_go_unless_they_are_among_the_last_or_in_use(tmp_path):
    code_caches.hold(str(tmp_path / "code-0"))
    for number in range(9):
        write(tmp_path, {f"code-{number}/vllm/model": "", "xdg/download": ""})
        os.utime(tmp_path / f"code-{number}", (number, number))
    code_caches.hold(str(tmp_path / "code-9"))
    assert set(os.listdir(tmp_path)) == {"xdg", *(f"code-{number}" for number in (0, 5, 6, 7, 8, 9))}


def test_folders_of_the_last_day_stay(tmp_path):
    write(tmp_path, {f"code-{number}/vllm/model": "" for number in range(9)})
    code_caches.hold(str(tmp_path / "code-9"))
    assert len(os.listdir(tmp_path)) == 10


SCRIPT = """
import os, runpy, sys
runpy.run_path(os.environ["HOOK"], run_name="sitecustomize")
before = os.environ["VLLM_CACHE_ROOT"]
import vllm.envs, vllm.compilation
sys.path.append("modules")
import transformers_modules.model
print(before, os.environ["VLLM_CACHE_ROOT"], vllm.envs.environment_variables["IMAGE_CODE"](), sep="\\n")
"""


PROGRAM = {
    "app/run.py": SCRIPT,
    "app/vllm/__init__.py": "",
    "app/vllm/envs.py": "environment_variables = {}\ncompile_factors = lambda: environment_variables",
    "app/vllm/compilation.py": "1",
    "modules/transformers_modules/model.py": "1",
}


def run_hooked(folder, changes):
    write(folder, PROGRAM | changes)
    environ = {
        "HOOK": str(Path(caches.__file__).with_name("sitecustomize.py")),
        "XDG_CACHE_HOME": str(folder),
    }
    command = [sys.executable, "-BS", "app/run.py"]
    return subprocess.check_output(command, cwd=folder, env=environ, text=True).splitlines()


def test_a_script_is_keyed_when_it_imports_vllm_and_vllm_is_told_of_remote_code(tmp_path, capfd):
    before, root, factor = run_hooked(tmp_path, {})
    assert ("/code-" in before, "/code-" in root) == (False, True)
    patched = run_hooked(tmp_path, {"app/vllm/compilation.py": "2"})
    remote = run_hooked(tmp_path, {"modules/transformers_modules/model.py": "2"})
    assert patched[1] != root == remote[1]
    assert len({factor, patched[2], remote[2]}) == 3
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("hashing", ["", "compile_factors = lambda: {}"])
def test_a_vllm_that_would_not_hash_the_key_gets_a_warning(tmp_path, capfd, hashing):
    run_hooked(tmp_path, {"app/vllm/envs.py": "environment_variables = {}\n" + hashing})
    assert "hashes its settings in an unknown way" in capfd.readouterr().err
