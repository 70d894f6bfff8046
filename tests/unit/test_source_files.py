"""Only what belongs to a source or a project is taken, and a change that would not be compiled is refused."""

import shutil
import subprocess

import pytest

from support.builds import printed_command
from support.tiny_source import write_files
from vllm_images import state
from vllm_images.build import contexts
from vllm_images.image_file.files import copy_project
from vllm_tools.common.wheel.checkout import Checkout
from vllm_tools.spec.errors import ToolError
from vllm_tools.steps import patch as source

RELEASE = {
    "setup.py": "a\n",
    ".gitignore": "/vllm/_version.py\n*_hip*\n*.log\nscratch/\n",
    "vllm/__init__.py": "",
    "vllm/rdna_hip.py": "tracked, although a rule ignores it",
    "csrc/main.cpp": "a\n",
    "rust/main.rs": "a\n",
    "rust/README.md": "a\n",
    "tests/token.json": "tracked, although it is named like a secret",
}
NEW = {"vllm/_version.py": "", "vllm/new é.py": "", "vllm/token.py": "", ".env.example": ""}
PRIVATE = {
    ".env": "A=b",
    "vllm/.env.local": "A=b",
    "examples/.aws/config": "",
    "examples/hf_token.txt": "",
    "examples/prod.env": "DB_PASS=made-up",
    "examples/server.pem": "-----BEGIN PRIVATE KEY-----\n",
}
IGNORED = {"examples/run.log": "", "scratch/notes.py": "", "scratch/_version.py": ""}


@pytest.fixture(autouse=True)
def bare_host(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setattr(source, "RELEASE", write_files(tmp_path / "release", RELEASE))


def git(folder, *arguments):
    subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments], cwd=folder, check=True)


def repository(folder, files):
    git(write_files(folder, files), "init", "-q")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-qm", "a")
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def taken_by_the_build(monkeypatch, context):
    monkeypatch.setattr(source, "SOURCE", context)
    return set(source._own_files())


@pytest.fixture(params=["checkout", "worktree", "sdist"])
def folder(request, tmp_path):
    folder = tmp_path / "my vllm"
    if request.param == "worktree":
        git(repository(tmp_path / "main", RELEASE), "worktree", "add", "-q", "--detach", folder)
    else:
        (repository if request.param == "checkout" else write_files)(folder, RELEASE)
    return write_files(folder, NEW | PRIVATE | IGNORED)


def test_the_command_sends_only_the_source(folder, monkeypatch, capsys):
    (folder / "tests/token.json").unlink()
    context = contexts.source(folder)
    assert not files_in(context) & {*PRIVATE, *IGNORED}
    assert taken_by_the_build(monkeypatch, context) == {*RELEASE, *NEW} - {"tests/token.json"}
    assert "ignored by git: .env, " in capsys.readouterr().err


def test_a_plain_build_takes_only_the_source(folder, monkeypatch, tmp_path):
    shutil.rmtree(tmp_path / "main", ignore_errors=True)  # A build cannot see a worktree's repository.
    assert taken_by_the_build(monkeypatch, folder) == {*RELEASE, *NEW}


def test_the_printed_command_names_the_copy(folder):
    state.remember("sources", "pypi\n")
    (word,) = (word for word in printed_command("--source", folder) if "context=source=" in word)
    assert word.endswith(f"={contexts.source(folder)}")


def test_a_file_added_by_force_is_taken_unless_it_is_private(tmp_path, monkeypatch):
    folder = repository(tmp_path / "vllm", RELEASE | {"vllm/new_hip.py": "", ".env": ""})
    assert taken_by_the_build(monkeypatch, contexts.source(folder)) == {*RELEASE, "vllm/new_hip.py"}


def test_the_copy_follows_the_folder(folder):
    contexts.source(folder)
    shutil.rmtree(folder / "rust")
    context = contexts.source(write_files(folder, {"rust": "a file", "csrc/main.cpp": "edited"}))
    assert [(context / name).read_text() for name in ("rust", "csrc/main.cpp")] == ["a file", "edited"]


def test_a_project_follows_the_rules_of_its_repository_and_of_its_submodules(tmp_path):
    project = {"pyproject.toml": "", "a/__init__.py": "", "a/_version.py": ""}
    team = repository(tmp_path / "team", {".gitignore": RELEASE[".gitignore"] + "_version.py\n"})
    repository(team / "plugin/vendored", {".gitignore": "local.cfg\n"})
    write_files(team / "plugin", project | PRIVATE | IGNORED | {"vendored/local.cfg": ""})
    copy_project(team / "plugin", tmp_path / "copy")
    assert files_in(tmp_path / "copy") == {*project, "vendored/.gitignore"}


@pytest.mark.parametrize(
    ("name", "more"), [("scratch/a", {}), ("a", {"PKG-INFO": "", ".gitignore": "*.log"})]
)
def test_a_project_in_an_ignored_folder_and_an_sdist_are_whole(tmp_path, name, more):
    project = {"pyproject.toml": "", "data.log": ""} | more
    copy_project(write_files(repository(tmp_path / "team", RELEASE) / name, project), tmp_path / "copy")
    assert files_in(tmp_path / "copy") == set(project)


def test_without_git_nothing_is_guessed(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolError, match="git is needed"):
        Checkout(tmp_path)


def test_a_damaged_repository_is_refused(tmp_path):
    folder = write_files(repository(tmp_path / "vllm", RELEASE), {".git/index": "damaged"})
    with pytest.raises(ToolError, match="git cannot list the files"):
        contexts.source(folder)


def check(tmp_path, origin="pypi", edited=None, patched=None):
    work = write_files(tmp_path / "work", RELEASE | ({edited: "b\n"} if edited else {}))
    hunk = "@@ -1 +1 @@\n-a\n+b\n" if patched in RELEASE else "@@ -0,0 +1 @@\n+b\n"
    (patch := tmp_path / "a.patch").write_text(f"--- a/{patched}\n+++ b/{patched}\n{hunk}")
    plan = {"device": "cpu", "kernels": "compiled", "origin": origin}
    source._check_compiled(plan, work, source._apply([patch] if patched else [], work))
    return (work / (edited or patched)).read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"edited": "rust/main.rs"},
        {"patched": "rust/main.rs"},
        {"patched": "rust/build.rs"},
        {"patched": "csrc/new.cpp"},
        {"patched": "setup.py"},
        {"patched": "csrc/main.cpp", "origin": "wheelhouse"},
        {"patched": "rust/main.rs", "origin": "wheelhouse"},
    ],
    ids=str,
)
def test_a_change_that_nothing_compiles_is_refused(tmp_path, change):
    with pytest.raises(ToolError, match=change.get("edited") or change["patched"]) as refusal:
        check(tmp_path, **change)
    assert refusal.value.code == "not-compiled"


@pytest.mark.parametrize(
    "change",
    [
        {"patched": "rust/README.md"},
        {"patched": "csrc/main.cpp"},
        {"edited": "rust/main.rs", "origin": "wheelhouse"},
    ],
    ids=str,
)
def test_a_change_that_is_compiled_or_needs_no_compiler_passes(tmp_path, change):
    assert check(tmp_path, **change) == "b\n"
