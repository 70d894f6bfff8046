"""The base that an image file locks, and the labels for the base, the repository and the revision."""

import json
import shutil
import subprocess

import pytest

from support.projects import write_image_file
from support.scripted_docker import scripted_docker
from vllm_images import base, offline
from vllm_images.build.recipe import make_recipe
from vllm_images.build.request import Request
from vllm_images.image_file import base_key, check, model, repository
from vllm_images.image_file.apply import apply
from vllm_images.network import Network
from vllm_images.paths import CONTEXT
from vllm_tools.spec.errors import ToolError

NAME = "registry.example.com:5000/debian:13"
OLD, NEW = (f"sha256:{digit * 64}" for digit in "12")


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.delenv("BASE_IMAGE", raising=False)


@pytest.fixture
def lock(monkeypatch, tmp_path):
    """Locks a base with a registry that gives this answer. Returns the lock's line."""

    def run(name, answer, upgrade=False):
        engine = scripted_docker(tmp_path, {"buildx imagetools inspect": answer})
        monkeypatch.setattr(base_key, "connect", lambda: engine)
        file = model.read(write_image_file(tmp_path, base=name))
        for path, text in base_key.lock_texts(file, upgrade, print).items():
            (file.lock / path).parent.mkdir(parents=True, exist_ok=True)
            (file.lock / path).write_text(text)
        return base_key.pinned(file)

    return run


AWAY = (1, "ERROR: connection refused")


def test_the_digest_stays_with_no_registry_until_an_upgrade_or_another_name(lock):
    assert lock(NAME, {"digest": OLD}) == lock(NAME, AWAY) == f"{NAME}@{OLD}"
    assert lock(NAME, {"digest": NEW}, upgrade=True) == f"{NAME}@{NEW}"
    assert lock(f"{NAME}.1", {"digest": OLD}) == f"{NAME}.1@{OLD}"
    assert lock(f"{NAME}@{NEW}", AWAY, upgrade=True) == f"{NAME}@{NEW}"


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"\ufeff{NAME}@{OLD}\r\n", OLD),
        (f"{NAME}@{OLD[:-9]}", NEW),
        (f"<<<<<<< a\n{NAME}@{OLD}\n=======\n{NAME}@{NEW}\n>>>>>>> b\n", NEW),
    ],
)
def test_only_a_damaged_digest_is_locked_again(lock, tmp_path, text, kept):
    lock(NAME, {"digest": OLD})
    (tmp_path / "vllm-image.lock" / base_key.LOCK).write_text(text)
    assert lock(NAME, {"digest": NEW}) == f"{NAME}@{kept}"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (NAME, "no digest for .*: connection refused"),
        ("https://example.com/debian", "not the name of an image"),
        ("debian@sha256:12", "not the name of an image"),
        ("--help", "not the name of an image"),
        ("vllm-images-base:0123456789ab", "no registry has"),
    ],
)
def test_a_base_that_cannot_be_locked_is_named(lock, name, message):
    with pytest.raises(ToolError, match=message):
        lock(name, AWAY)


@pytest.fixture
def team(tmp_path):
    """The example, whose lock has no base."""
    return shutil.copytree(CONTEXT / "examples/team", tmp_path / "my team") / model.NAME


def with_base(team, name):
    team.write_text(f'base = "{name}"\n{team.read_text()}')
    return model.read(team)


def recipe(file):
    return make_recipe(apply(Request(sources="pypi"), file), Network(), "x86_64")


def test_a_new_base_needs_a_lock_and_the_build_takes_its_digest(team):
    assert "BASE_IMAGE" not in recipe(model.read(team)).arguments
    file = with_base(team, NAME)
    with pytest.raises(ToolError, match="no digest for `base`"):
        check.check(file, None)
    (file.lock / base_key.FOLDER).mkdir()
    (file.lock / base_key.LOCK).write_text(f"{NAME}@{OLD}\n")
    made = recipe(file)
    assert made.arguments["BASE_IMAGE"] == f"{NAME}@{OLD}"
    inherited = {repository.SOURCE: "", repository.REVISION: ""}
    assert made.labels.items() >= ({base.NAME_LABEL: NAME, base.DIGEST_LABEL: OLD} | inherited).items()


def test_only_a_mirror_may_stand_for_the_locked_base(team, monkeypatch, tmp_path):
    file = with_base(team, f"{NAME}@{OLD}")
    monkeypatch.setenv("BASE_IMAGE", f"mirror.example.com/debian@{OLD}")
    assert recipe(file).arguments["BASE_IMAGE"] == f"mirror.example.com/debian@{OLD}"
    monkeypatch.setenv("BASE_IMAGE", "mirror.example.com/debian:13")
    with pytest.raises(ToolError, match="BASE_IMAGE would replace it"):
        recipe(file)

    held = {"device": "cpu", "sources": "pypi", "release": "0.33.0", "platform": "linux/amd64", "base": "b"}
    held |= {"targets": [], "extras": [], "created": 0, "base_image": f"{NAME}@{NEW}"}
    offline.Folder(tmp_path).seal(held)
    with pytest.raises(ToolError, match=f"not fetched for .*the base {NAME}@{OLD}"):
        offline.Folder(tmp_path).complete(Request(image_file=file))


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("debian:trixie-slim", "docker.io/library/debian:trixie-slim"),
        ("acme/debian:13", "docker.io/acme/debian:13"),
        ("localhost/debian:13", "localhost/debian:13"),
    ],
)
def test_the_base_is_named_in_full(reference, name):
    assert base.labels(reference) == {base.NAME_LABEL: name, base.DIGEST_LABEL: ""}


def test_a_base_made_here_is_known_by_its_image_id(tmp_path):
    (tmp_path / "root.tar").write_text("files")
    tag = base.write_archive(tmp_path / "root.tar", archive := tmp_path / "base.tar")
    assert base.labels(tag, archive)[base.DIGEST_LABEL].startswith(f"sha256:{tag.partition(':')[2]}")
    assert base.labels(f"{base.REPOSITORY}:another", archive)[base.DIGEST_LABEL] == ""


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("https://example.com/acme/image.git", "https://example.com/acme/image"),
        ("https://ci:hunter2@example.com:8443/acme/image.git/", "https://example.com:8443/acme/image"),
        ("https://hunter2@example.com/acme/image?token=hunter2#x", "https://example.com/acme/image"),
        ("https://me@acme.com:hun/ter#2@example.com/acme/image", "https://example.com/acme/image"),
        ("git@example.com:acme/image.git", "https://example.com/acme/image"),
        ("ssh://me:hunter2@example.com:2222/acme/image.git", "https://example.com/acme/image"),
        ("/home/me/image.git", ""),
        ("../image", ""),
        ("file:///home/me/image.git", ""),
        ("file://localhost/home/me/image.git", ""),
        ("C:/Users/me/image", ""),
        ("ext::fetch --password hunter2", ""),
        ("", ""),
    ],
)
def test_a_remote_gives_neither_a_login_nor_a_folder(remote, address):
    assert repository.web_address(remote) == address


def git(folder, *words):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()


@pytest.fixture
def committed(team):
    git(team.parent, "init", "--quiet")
    assert repository.labels(model.read(team)) == {}
    git(team.parent, "add", ".")
    git(team.parent, "commit", "--quiet", "--message=Start")
    git(team.parent, "remote", "add", "origin", "https://ci:hunter2@example.com/acme/image.git")
    return git(team.parent, "rev-parse", "HEAD")


def test_the_labels_name_the_commit_and_change_no_build_argument(team, committed):
    (team.parent / "results.xml").touch()
    first = recipe(model.read(team))
    assert first.labels[repository.SOURCE] == "https://example.com/acme/image"
    assert first.labels[repository.REVISION] == committed
    git(team.parent, "commit", "--quiet", "--allow-empty", "--message=Again")
    second = recipe(model.read(team))
    assert second.labels[repository.REVISION] != committed
    assert (first.arguments, first.contexts) == (second.arguments, second.contexts)
    assert "hunter2" not in json.dumps(second.labels)
    second.request.check()


@pytest.mark.parametrize("changed", [model.NAME, "plugins/acme/new.py", "vllm-image.lock/new.txt"])
def test_a_change_that_is_not_committed_shows(team, committed, changed):
    with (team.parent / changed).open("a") as file:
        file.write("\n")
    assert repository.labels(model.read(team))[repository.REVISION] == f"{committed}-dirty"


def test_an_image_file_that_is_not_committed_shows(team, committed):
    other = write_image_file(team.parent / "other", user="root")
    assert repository.labels(model.read(other))[repository.REVISION] == f"{committed}-dirty"


def test_a_repository_that_ignores_the_image_file_is_not_its_source(team, committed):
    (team.parent / ".gitignore").write_text("*\n")
    assert repository.labels(model.read(write_image_file(team.parent / "other", user="root"))) == {}
    assert repository.labels(model.read(team))[repository.REVISION] == committed
