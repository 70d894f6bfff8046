"""The guards of `lock` that need no resolution."""

import dataclasses
import threading
from pathlib import Path

import pytest

from support import fake_vllm
from support.index import serve_index
from support.loopback import answering
from support.wheels import make_wheel
from vllm_images.lock import index, inputs, lockfile, store
from vllm_images.lock.cpu_torch import cpu_torch
from vllm_images.lock.model import exact_pins
from vllm_images.lock.resolver import Resolver
from vllm_images.lock.tree import Tree
from vllm_images.network import Network
from vllm_tools.spec import requirements
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Pin


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))


@pytest.fixture
def served(tmp_path):
    folder = tmp_path / "index"
    folder.mkdir()
    fake_vllm.make_sdist(folder, "vllm", "1.0.0", fake_vllm.FILES)
    return folder


def tree(changes=None):
    return Tree({name: text.encode() for name, text in (fake_vllm.FILES | (changes or {})).items()})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirement_files_read_the_same_however_they_were_saved(encoding):
    text = f"# café \\\r\nA_b == 1 \\\r\n  --hash=sha256:{'a' * 64}\r\n-r ../b.txt # why"
    entries = requirements.read({"x/a.txt": text.encode(encoding), "b.txt": b"c==2"}, "x/a.txt")
    assert exact_pins(entries, "x86_64") == {
        "a-b": Pin("a-b", "1", hashes={"a" * 64}),
        "c": Pin("c", "2", frozenset()),
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"-r a.txt", "includes itself"),
        (b"-r b.txt", "b.txt, which a.txt includes, is missing"),
        (b"fine\n-e ./here", "a.txt, line 2"),
        (b"<<<<<<< HEAD", "a.txt, line 1"),
        (b"caf\xe9 latte", "a.txt, line 1"),
    ],
)
def test_unreadable_requirement_files_are_named(data, message):
    with pytest.raises(ToolError, match=message):
        requirements.read({"a.txt": data}, "a.txt")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"requirements/common.txt": "mine @ https://example.com/mine.whl"}, "mine by URL"),
        ({"setup.py": "setup(extras_require={'audio': computed()})"}, "extra 'audio'"),
        ({"setup.py": "setup("}, "cannot be parsed"),
    ],
)
def test_a_tree_that_cannot_be_locked_is_refused(changes, message):
    with pytest.raises(ToolError, match=message):
        [
            inputs.from_pypi(e)
            for found in inputs.entries(tree(changes), "cpu", "x86_64").values()
            for e in found
        ]


@pytest.mark.parametrize(
    ("source", "required"),
    [
        (fake_vllm.platform("logger.warning_once('slow')"), False),
        (fake_vllm.platform("raise RuntimeError"), True),
        (fake_vllm.platform("refuse_to_start()"), True),
        ("if is_x86() and not has_triton():\n    raise RuntimeError\n", True),
        ("", True),
    ],
)
def test_triton_cpu_is_required_unless_vllm_is_seen_only_to_warn(source, required):
    assert tree({"vllm/platforms/cpu.py": source}).requires_triton_cpu() is required


def test_triton_cpu_is_read_from_the_tree():
    assert inputs.triton_cpu(tree())["required"] is True
    unnamed = inputs.triton_cpu(tree({"requirements/cpu.txt": "torch"}))
    assert (unnamed["url"], unnamed["required"]) == ("", True)


@pytest.mark.parametrize(
    ("text", "message"),
    [("[a", "not valid TOML"), ("[a]", "reason"), ("[a]\nreason='r'\nreleases='new'", "bad rule")],
)
def test_a_bad_left_out_rule_is_refused(tmp_path, monkeypatch, text, message):
    (tmp_path / "left-out.toml").write_text(text)
    monkeypatch.setattr(inputs, "folder", lambda: tmp_path)
    with pytest.raises(ToolError, match=message):
        inputs.left_out("1.0.0")


@pytest.mark.parametrize(
    ("lock", "message"), [("", "pins no \\+cpu build"), (fake_vllm.cpu_lock(hashed=False), "give hashes for")]
)
def test_cpu_torch_is_never_locked_without_hashes(served, lock, message):
    other_version = {"requirements/test/cpu.txt": fake_vllm.cpu_lock().replace("2.0", "2.1")}
    fake_vllm.make_sdist(served, "vllm", "1.1.0", other_version)
    with serve_index(served) as url, pytest.raises(ToolError, match=message):
        cpu_torch(tree({"requirements/test/cpu.txt": lock}), "1.0.0", index.Index(Network(url)), {})


def test_an_sdist_is_cached_and_checked_on_every_use(served, monkeypatch):
    monkeypatch.setattr("vllm_tools.common.download.FIRST_PAUSE", 0)
    with serve_index(served) as url:
        listing = index.Index(Network(url))
        file = listing.sdist("1.0.0")
        with pytest.raises(ToolError, match="it should have 0000"):
            listing.download(dataclasses.replace(file, url=file.url.replace(file.sha256, "0" * 64)))
        listing.download(file).write_bytes(b"damaged")
        assert listing.download(file).read_bytes() == (served / file.filename).read_bytes()
        asked = len(url.requests)
        listing.download(file)
        assert len(url.requests) == asked


def test_an_index_without_hashes_is_refused(served):
    with serve_index(served, hashes=False) as url, pytest.raises(ToolError, match="no sha256 for vllm"):
        index.Index(Network(url)).sdist("1.0.0")


def test_a_damaged_wheel_is_named(served):
    make_wheel(served, "plain", "1").write_bytes(b"not a wheel")
    with serve_index(served) as url, pytest.raises(ToolError, match=r"(?s)plain.*Fix: "):
        Resolver(Network(url), "x86_64").resolve({"runtime": ["plain"]})


def test_an_index_that_refuses_is_explained(served):
    with serve_index(served, auth=("user", "secret")) as url, pytest.raises(ToolError, match="401"):
        index.Index(Network(url))


def test_an_answer_that_is_no_listing_is_explained():
    with (
        answering({"/vllm/": (200, {}, b"Please log in")}) as server,
        pytest.raises(ToolError, match="mirror of PyPI"),
    ):
        index.Index(Network(server.url)).sdist("1.0.0")


def test_versions_that_differ_by_architecture_get_markers():
    by_arch = {
        "x86_64": {"a": Pin("a", "1", hashes={"1" * 64})},
        "aarch64": {"a": Pin("a", "2", hashes={"2" * 64})},
    }
    entries = requirements.read({"f": lockfile.render("1.0.0", "cuda", "test", by_arch).encode()}, "f")
    assert {arch: exact_pins(entries, arch) for arch in by_arch} == by_arch


def test_an_interrupted_write_keeps_the_old_locks(tmp_path, monkeypatch):
    target = tmp_path / "locks/1.0.0"
    assert store.write(target, {"a": "old"})
    assert not store.write(target, {"a": "old"})
    rename = Path.rename

    def interrupted(path, to):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        store.write(target, {"a": "new", "b": "new"})
    assert sorted(target.parent.rglob("*")) == [target, target / "a"]
    assert (target / "a").read_text() == "old"


def test_a_second_command_waits_for_the_first(tmp_path):
    order = []

    def second():
        with store.exclusive(tmp_path / "1.0.0"):
            order.append("second")

    thread = threading.Thread(target=second)
    with store.exclusive(tmp_path / "1.0.0"):
        thread.start()
        thread.join(0.1)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]
