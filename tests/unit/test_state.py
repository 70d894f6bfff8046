"""What one build leaves for the next, and what happens when those files are damaged."""

import io
import socket
import tarfile
from types import SimpleNamespace

import pytest

from support.loopback import answering
from support.self_signed import write_certificate
from vllm_images import base, build, debian, network, paths, state
from vllm_images.build import sources
from vllm_images.build.request import Request
from vllm_images.network import Network
from vllm_tools.spec.errors import ToolError

DAMAGE = pytest.mark.parametrize("damage", [b"", b"\0" * 20, b"\xff\xfe\x80", b"two\nlines"])
RELEASE = {"release": "1"}


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(build, "host_network", Network)
    monkeypatch.setattr(sources, "triton_cpu_url", lambda _, hosts: f"{hosts['TORCH_INDEX']}/triton.whl")
    paths.state_dir().mkdir()
    return paths.state_dir()


def choose(url):
    return sources.choose_sources(Network(), {"VLLM_INDEX": url, "TORCH_INDEX": url}, RELEASE)


def test_a_choice_that_came_from_a_timeout_is_not_kept(monkeypatch, folder, capsys):
    monkeypatch.setattr(sources, "DEADLINE", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert choose(f"http://127.0.0.1:{silent.getsockname()[1]}") == "pypi"
    assert "the next build asks again" in capsys.readouterr().err
    assert not (folder / "sources").exists()


@pytest.mark.parametrize(("status", "kept"), [(503, False), (429, False), (403, True)])
def test_only_a_lasting_refusal_is_kept(monkeypatch, folder, status, kept):
    monkeypatch.setattr(sources, "DEADLINE", 60)
    with answering(dict.fromkeys(["/1/cpu/vllm/", "/torch/", "/triton.whl"], (status, {}, b""))) as server:
        assert choose(server.url) == "pypi"
    assert (folder / "sources").exists() == kept


def test_printing_changes_no_later_build(monkeypatch, folder, capsys):
    monkeypatch.setattr(sources, "probe", lambda *_: ([], False))
    build.print_commands(Request(sources="auto", refresh=True, platform="linux/amd64"))
    command = capsys.readouterr().out
    assert "SOURCES=upstream" in command
    assert "REFRESH=" in command
    assert list(folder.iterdir()) == []


def test_a_wheelhouse_without_wheels_is_refused(tmp_path):
    with pytest.raises(ToolError, match="holds no wheel"):
        build.print_commands(Request(sources="pypi", wheelhouse=tmp_path))


def test_a_refresh_is_kept_for_later_builds():
    assert state.refresh_stamp(renew=False) is None
    assert state.refresh_stamp(renew=True) == state.refresh_stamp(renew=False)


@DAMAGE
def test_a_damaged_choice_is_made_again(monkeypatch, folder, capsys, damage):
    monkeypatch.setattr(sources, "probe", lambda *_: ([], False))
    (folder / "sources").write_bytes(damage)
    assert choose("unused") == "upstream"
    assert "sources is damaged" in capsys.readouterr().err
    assert (folder / "sources").read_text() == "upstream\n"


@DAMAGE
def test_a_damaged_stamp_heals_and_keeps_the_updates(folder, capsys, damage):
    (folder / "refreshed").write_bytes(damage)
    assert state.refresh_stamp(renew=False) == state.refresh_stamp(renew=False) is not None
    assert capsys.readouterr().err.count("refreshed is damaged") == 1


@DAMAGE
def test_a_damaged_ca_bundle_is_written_again(tmp_path, damage):
    certificate = write_certificate(tmp_path)
    bundle = network.shared_bundle(certificate)
    intact = bundle.read_bytes()
    bundle.write_bytes(damage)
    assert network.shared_bundle(certificate).read_bytes() == intact


def tar_of(name, content):
    entry, buffer = tarfile.TarInfo(name), io.BytesIO()
    entry.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("change", "remade"),
    [
        (lambda archive: archive, False),
        (lambda archive: archive.replace(b"files", b"\0" * 5), True),
        (lambda archive: archive[:2000], True),
        (lambda _: tar_of("manifest.json", b"7"), True),
        (lambda _: tar_of("manifest.json", b'[{"RepoTags": [null]}]'), True),
    ],
    ids=["intact", "layer", "cut short", "manifest", "tag"],
)
def test_a_damaged_base_is_made_again(monkeypatch, folder, tmp_path, change, remade):
    archive = folder / "base/slim.tar"
    archive.parent.mkdir()
    (tmp_path / "root.tar").write_bytes(b"files" * 1000)
    tag = base.write_archive(tmp_path / "root.tar", archive)
    archive.write_bytes(change(archive.read_bytes()))
    monkeypatch.setattr(debian, "usable", lambda: True)
    monkeypatch.setattr(base, "_make", lambda *_: "new:1")
    empty = SimpleNamespace(inspect_image=lambda _: None, run=lambda *_: None)
    assert base.local_base(Network(), engine=empty) == f"docker-image://{'new:1' if remade else tag}"


@pytest.mark.parametrize("has_fixes", [True, False])
def test_a_stored_base_without_security_fixes_is_never_used(monkeypatch, folder, tmp_path, has_fixes):
    main_only = Network(debian_mirror="http://example.com/debian-security")
    both = Network(debian_mirror=main_only.debian_mirror, debian_security_mirror="http://example.org")
    text = debian.sources(both, debian.SUITE)
    stored = text if has_fixes else text.partition("\n\n")[0]
    (tmp_path / "root.tar").write_bytes(tar_of("./etc/apt/sources.list.d/debian.sources", stored.encode()))
    archive = folder / "base/slim.tar"
    archive.parent.mkdir()
    tag = base.write_archive(tmp_path / "root.tar", archive)
    monkeypatch.setattr(debian, "usable", lambda: True)
    holding_it = SimpleNamespace(inspect_image=lambda _: {"Id": "x"})
    if not has_fixes:
        with pytest.raises(ToolError, match="Set DEBIAN_SECURITY_MIRROR"):
            base.local_base(main_only, engine=holding_it)
    monkeypatch.setattr(base, "_make", lambda *_: "new:1")
    assert base.local_base(both, engine=holding_it) == f"docker-image://{tag if has_fixes else 'new:1'}"
