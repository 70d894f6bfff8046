"""Moving an image file to another release, which has no stock lock, with the real uv."""

import shlex
import shutil
from dataclasses import replace

import pytest

from support import fake_vllm
from support.command import succeeds, vllm_images
from support.fake_vllm import RELEASE, pointed_at, pointed_at_a_copy
from support.projects import write_image_file
from support.wheels import make_wheel
from vllm_images.image_file import carry, check, model
from vllm_images.image_file.lock import lock_file
from vllm_images.lock import lock_release, store
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import read_lock

NEXT = "1.1.0"


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """It has codec 1 and web 2, and the index has codec 2 and web 3 too."""
    root = tmp_path_factory.mktemp("move")
    (root / "index").mkdir()
    fake_vllm.populate(root / "index")
    make_wheel(root / "index", "pixels", "1")
    with pointed_at(root) as locks:
        lock_release(RELEASE, device="cuda")
    return locks


class Team:
    def __init__(self, root):
        self.root, self.index = root, root / "index"

    def write(self, **keys):
        self.file = model.read(write_image_file(self.root / "team", **{"device": "cuda"} | keys))
        return self

    def lock(self, *upgrade, **options):
        lock_file(self.file, upgrade=upgrade, **options)
        check.check(self.file, None)
        return store.contents(self.file.lock)

    def publish(self, release, more="", tested="codec==1\n"):
        files = fake_vllm.FILES | {"requirements/test/cuda.txt": tested}
        files["requirements/common.txt"] += more
        fake_vllm.make_sdist(self.index, "vllm", release, files)

    @property
    def release(self):
        (folder,) = self.file.lock.iterdir()
        return folder.name

    def versions(self, *names):
        folder = self.file.lock / self.release / "cuda"
        pins = read_lock(folder / "runtime.txt", "x86_64") | read_lock(folder / "additions.txt", "x86_64")
        return [pins[name].version for name in names]


@pytest.fixture
def team(stock, tmp_path):
    with pointed_at_a_copy(stock, tmp_path):
        yield Team(tmp_path)


def test_one_step_moves_the_file_and_a_colleague_locks_the_same_bytes(team, monkeypatch, capsys):
    team.write(release=RELEASE, packages=["pixels"], overrides=["web==4"]).lock("codec")
    make_wheel(team.index, "pixels", "2")
    team.publish(NEXT, "sound\n")
    capsys.readouterr()
    first = team.write(release=NEXT, packages=["pixels"], overrides=["web==4"]).lock(markdown=True)
    page, said = capsys.readouterr()
    assert {name.rpartition("/")[0] for name in first} == {NEXT, f"{NEXT}/cuda"}
    assert [path.name for path in (team.root / "my locks").iterdir()] == [RELEASE]
    assert team.versions("codec", "pixels", "web") == ["2", "1", "4"]
    assert "  vllm: 1.0.0 -> 1.1.0 (cuda)\n  sound: none -> 1, new (cuda)\n" in said
    assert "| sound | none | 1 | new | cuda |" in page
    assert "- overridden: vllm 1.1.0 needs web\\<4 (cuda)" in page

    # The index moves on, and the colleague has another stock lock of the release.
    make_wheel(team.index, "evals", "2")
    make_wheel(team.index, "nvidia-blas", "2")
    monkeypatch.setenv("VLLM_IMAGES_STATE", str(team.root / "another state"))
    monkeypatch.setenv("VLLM_IMAGES_LOCKS", str(team.root / "other locks"))
    assert team.lock() == first
    lock_release(NEXT, device="cuda")
    assert team.lock(markdown=True) == first
    assert "No package has changed." in capsys.readouterr().out

    team.write(release=NEXT).lock()
    said = capsys.readouterr().err
    assert "web: 4 -> 2, older, because the stock lock of vLLM 1.1.0 has this version" in said
    assert "pixels: 1 -> none, removed" in said


def test_a_release_without_a_stock_lock_keeps_its_pins_through_a_repair_and_a_new_extra(team):
    team.write(release=NEXT).lock()
    make_wheel(team.index, "evals", "2")
    make_wheel(team.index, "grammar", "2")
    (team.file.lock / NEXT / "cuda/test.txt").unlink()
    team.lock()
    files = team.write(release=NEXT, extras=["audio"]).lock()
    assert b"sound==1" in files[f"{NEXT}/cuda/extra-audio.txt"]
    assert (b"evals==1" in files[f"{NEXT}/cuda/test.txt"], team.versions("grammar")) == (True, ["1"])


def test_an_upgrade_that_a_release_rules_out_is_named_and_comes_back_with_the_next(team, capsys):
    team.write(release=RELEASE).lock("codec")
    team.publish(NEXT, "codec < 2\n")
    team.write(release=NEXT).lock()
    said = capsys.readouterr().err
    assert "codec: 2 -> 1, older, because vLLM's requirements/common.txt, line 7, allows codec<2" in said
    assert "Your upgrade of codec to 2 does not hold" in said
    team.publish("1.2.0")
    team.write(release="1.2.0").lock()
    assert team.versions("codec") == ["2"]


def test_an_upgrade_outweighs_a_stock_version_that_would_undo_it(team, capsys):
    team.write(release=RELEASE).lock(upgrade_all=True)
    make_wheel(team.index, "grammar", "2", requires=["codec<2"])
    team.publish(NEXT, tested="codec==1\ngrammar==2\n")
    team.write(release=NEXT).lock()
    assert team.versions("codec", "grammar") == ["2", "1"]
    make_wheel(team.index, "viewer", "1", requires=["codec<2"])
    team.write(release=NEXT, packages=["viewer"]).lock()
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "codec: 2 -> 1" in line)
    assert "older, because" in line and "viewer" in line and "codec<2" in line


def test_an_upgrade_moves_no_other_package_back(team):
    team.write(release=RELEASE, packages=["pixels"]).lock()
    make_wheel(team.index, "pixels", "2")
    make_wheel(team.index, "pixels", "3", requires=["web<2"])
    team.lock("pixels")
    assert team.versions("pixels", "web") == ["2", "2"]


def test_an_upgraded_protected_package_stays(team):
    team.write(release=RELEASE, unprotect=["nvidia-blas"]).lock()
    make_wheel(team.index, "nvidia-blas", "2")
    assert (team.lock(upgrade_all=True), team.versions("nvidia-blas")) == (team.lock(), ["2"])


def test_latest_is_locked_like_a_range(team):
    team.write(release=RELEASE).lock()
    with pytest.raises(ToolError, match=r"`release` holds vLLM at 1\.0\.0"):
        team.lock("vllm")
    with pytest.raises(ToolError, match="`release` changed"):
        check.check(team.write(release="latest").file, None)
    team.publish("1.3.0rc1")
    first = team.lock()
    team.publish("1.2.0")
    assert (team.lock(), team.release) == (first, NEXT)
    team.lock("vllm")
    assert team.release == "1.2.0"
    with pytest.raises(ToolError, match="has no vllm==7"):
        team.lock("vllm==7")
    team.lock(f"vllm=={RELEASE}")
    assert team.release == RELEASE


def test_a_file_with_no_release_keeps_the_one_in_its_lock(team, monkeypatch):
    first = team.write(release=RELEASE).lock()
    shutil.rmtree(team.root / "my locks")
    assert team.write().lock() == first
    done = vllm_images("build", "--print", "--file", team.file.path)
    succeeds(done)
    assert f"--build-arg=RELEASE={RELEASE}" in shlex.split(done.stdout)
    team.lock(upgrade_all=True)
    assert team.release == RELEASE
    monkeypatch.setattr(carry, "RELEASE", NEXT)
    monkeypatch.setattr("vllm_images.image_file.wanted.Wanted.own_triton", True)
    team.lock("vllm")
    assert team.release == NEXT


def test_a_pin_that_the_file_never_moved_follows_the_new_release_down(team):
    team.write(release=RELEASE).lock()
    make_wheel(team.index, "web", "1.5")
    team.publish(NEXT, tested="codec==1\nweb==1.5\n")
    team.write(release=NEXT).lock()
    assert team.versions("web") == ["1.5"]


def test_other_sources_keep_the_upgrades_and_the_additions(team):
    keys = {"release": RELEASE, "device": "cpu", "packages": ["pixels"]}
    team.write(sources="pypi", **keys).lock("codec")
    make_wheel(team.index, "pixels", "2")
    files = team.write(sources="upstream", **keys).lock()
    assert b"codec==2" in files[f"{RELEASE}/cpu-upstream/runtime.txt"]
    assert b"pixels==1" in files[f"{RELEASE}/cpu-upstream/additions.txt"]
    assert team.lock() == files


def test_a_variant_that_stays_does_not_stop_the_other_from_moving(team, monkeypatch):
    held = [replace(each, release=RELEASE) if each.sources == "pypi" else each for each in check.VARIANTS]
    monkeypatch.setattr(check, "variants", lambda *_: [each for each in held if each.device == "cpu"])
    team.write(release="latest", device="cpu").lock()
    team.publish("1.2.0")
    team.lock("vllm==1.2.0")
    assert check.held_releases(team.file) == {"cpu-pypi": RELEASE, "cpu-upstream": "1.2.0"}


def test_a_checkouts_new_requirement_is_locked_whatever_the_stock_lock_has(team):
    for name, text in fake_vllm.FILES.items():
        (path := team.root / "team/vllm" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    team.write(release=RELEASE, source="vllm").lock()
    with (team.root / "team/vllm/requirements/common.txt").open("a") as file:
        file.write("pixels\n")
    first = team.lock()
    assert b"pixels==1" in first[f"{RELEASE}/cuda/runtime.txt"]
    make_wheel(team.index, "pixels", "2")
    assert team.lock() == first
