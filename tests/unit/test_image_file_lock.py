"""Locking an image file, with the real uv against a miniature vLLM. Each fix that an error suggests is followed."""

import json
import os
import re
import shutil
import subprocess
import tomllib

import pytest

from support import fake_vllm, tiny_model
from support.fake_vllm import RELEASE, pointed_at, pointed_at_a_copy
from support.projects import make_project, write_image_file
from support.wheels import make_wheel
from vllm_images.image_file import check, model
from vllm_images.image_file.lock import lock_file
from vllm_images.lock import lock_release, store
from vllm_tools.plan.additions import read_additions
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import read_lock
from vllm_tools.spec.wheels import sha256


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    (root / "index").mkdir()
    fake_vllm.populate(root / "index")
    with pointed_at(root) as locks:
        lock_release(RELEASE)
    make_wheel(root / "index", "vision", "1", requires=["torch", "vllm>=1", "pixels"])
    make_wheel(root / "index", "pixels", "1")
    make_wheel(root / "index", "plots", "2")
    make_wheel(root / "index", "setuptools", "80")
    make_wheel(root / "index", "torch", "3.0", requires=["nvidia-dnn", "triton"])
    make_wheel(root / "index", "nvidia-dnn", "1")
    return locks


class Team:
    def __init__(self, root):
        self.folder, self.index = root / "team", root / "index"

    def lock(self, upgrade=(), upgrade_all=False, only=None, **keys):
        if keys:
            write_image_file(self.folder, **{"release": RELEASE, "device": "cuda"} | keys)
        lock_file(self.file, only, upgrade, upgrade_all)
        check.check(self.file, only)

    @property
    def file(self):
        return model.read(self.folder / model.NAME)

    def versions(self, name, variant="cuda"):
        pins = read_lock(self.file.lock / RELEASE / variant / f"{name}.txt", "x86_64")
        return {name: pin.version for name, pin in pins.items()}

    @property
    def record(self):
        return json.loads((self.file.lock / RELEASE / "cuda/vllm-image.json").read_text())


@pytest.fixture
def team(stock, tmp_path):
    with pointed_at_a_copy(stock, tmp_path):
        yield Team(tmp_path)


def suggested_keys(error):
    return tomllib.loads("\n".join(re.findall(r"\w+ = \[.*?\]", error.fix)))


def test_additions_leave_the_stock_pins_alone_in_every_variant(stock, team):
    team.lock(device="cpu", packages=["vision"], extras=["audio"])
    for variant in ("cpu-pypi", "cpu-upstream"):
        assert team.versions("additions", variant) == {"pixels": "1", "vision": "1"}
        for name in ("runtime.txt", "extra-audio.txt", "test.txt"):
            ours = read_lock(team.file.lock / RELEASE / variant / name, "x86_64")
            assert ours == read_lock(stock / variant / name, "x86_64")
    everything = b"".join(store.contents(team.file.lock).values()).decode()
    assert not [word for word in ("127.0.0.1", "secret", str(team.folder.parent)) if word in everything]


def test_a_pin_stays_until_it_is_upgraded(team):
    team.lock(packages=["vision"])
    before = store.contents(team.file.lock)
    make_wheel(team.index, "pixels", "2")
    team.lock()
    assert store.contents(team.file.lock) == before
    team.lock(["pixels"])
    assert (team.versions("additions")["pixels"], team.versions("runtime")["codec"]) == ("2", "1")
    team.lock(upgrade_all=True)
    assert [team.versions("runtime")[name] for name in ("codec", "web", "torch")] == ["2", "3", "2.0"]


def test_a_test_pin_does_not_choose_an_addition(team, capsys):
    team.lock(packages=["plots"])
    assert team.versions("additions") == {"plots": "2"}
    assert "vLLM's tests pin plots 1, which gives way to 2" in capsys.readouterr().err


def test_a_version_outside_vllms_range_needs_an_override_which_can_be_taken_back(team):
    with pytest.raises(ToolError, match=r"requirements/common\.txt, line 3, allows web<4") as caught:
        team.lock(packages=["web==4"])
    assert not team.file.lock.exists()
    make_wheel(team.index, "site", "1", requires=["web<3"])
    team.lock(packages=["web==4", "site"], **suggested_keys(caught.value))
    assert team.versions("runtime")["web"] == "4"
    ranges = ["site 1 needs web<3", "vllm 1.0.0 needs web<4"]
    assert team.record["overrides"] == {"web": {"version": "4", "ranges": ranges}}
    team.lock(packages=[])
    assert (team.versions("runtime")["web"], team.record["overrides"]) == ("2", {})


def test_a_protected_package_needs_the_switch(team):
    with pytest.raises(ToolError, match="torch is protected") as caught:
        team.lock(overrides=["torch==3.0"])
    team.lock(overrides=["torch==3.0"], **suggested_keys(caught.value))
    runtime = team.versions("runtime")
    assert (runtime["torch"], "nvidia-dnn" in runtime, "nvidia-blas" in runtime) == ("3.0", True, False)
    assert team.record["overrides"]["torch"]["ranges"] == ["vllm 1.0.0 needs torch==2.0"]


def test_the_fix_for_a_held_protected_pin_works(team):
    team.lock(packages=[])
    with pytest.raises(ToolError, match="torch stays at 2") as caught:
        team.lock(["torch"])
    team.lock(**suggested_keys(caught.value))
    assert team.versions("runtime")["torch"] == "3.0"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"device": "cpu", "packages": ["triton"], "unprotect": ["all"]}, "Put triton-cpu's path"),
        ({"packages": ["openai-harmony"]}, "overwrites the files of oss-harmony"),
        ({"overrides": ["vllm==1.1.0"]}, "Set `release`"),
        ({"packages": ["needy"]}, "(?s)cannot all be installed.*torch"),
        ({"packages": ["absent"]}, "absent"),
        ({"extras": ["vidoe"]}, "unknown extra 'vidoe'"),
        ({"release": "1.1.7"}, "no vLLM release '1.1.7'"),
    ],
)
def test_a_refusal_loses_nothing(team, keys, message):
    make_wheel(team.index, "needy", "1", requires=["torch>=3"])
    team.lock(packages=["vision"])
    before = store.contents(team.file.lock)
    with pytest.raises(ToolError, match=message):
        team.lock(**keys)
    assert store.contents(team.file.lock) == before


def test_a_package_that_needs_triton_brings_none_to_a_cpu_image(team):
    make_wheel(team.index, "kernels", "1", requires=["triton"])
    team.lock(device="cpu", sources="pypi", packages=["kernels"])
    assert "triton" not in team.versions("additions", "cpu-pypi") | team.versions("runtime", "cpu-pypi")


def test_folders_and_sdists_get_locked_build_tools(team):
    make_project(team.folder / "my plugin", "acme", ["pixels"], tools=["setuptools", "torch"])
    team.lock(packages=["./my plugin", "words"], build_tools=["wheel"])
    assert team.versions("additions") == {"pixels": "1", "words": "1"}
    assert team.versions("build/acme") == team.versions("build/words") == {"setuptools": "80", "wheel": "1"}


def test_a_vllm_wheel_by_url_is_locked_from_its_own_metadata(team):
    requires = ["torch==3.0", "web>=4", "pixels"]
    wheel = make_wheel(team.index / "nightly", "vllm", "1.2.0.dev5+g1234", requires=requires)
    url = f"{os.environ['TEST_INDEX_ROOT']}/nightly/{wheel.name.replace('+', '%2B')}"
    team.lock(packages=[url])
    local = team.record["local"]["vllm"]
    assert (local["version"], local["sha256"], local["replaces"]) == ("1.2.0.dev5+g1234", sha256(wheel), True)
    assert [team.versions("runtime")[name] for name in ("torch", "web")] == ["3.0", "4"]
    assert team.versions("additions") == {"pixels": "1"}

    make_wheel(wheel.parent, "vllm", "1.2.0.dev5+g1234", {"swapped.py": ""}, requires)
    shutil.rmtree(team.folder.parent / "state/downloads")
    with pytest.raises(ToolError, match="no longer the file that was locked"):
        team.lock()
    team.lock(["vllm"])
    assert team.record["local"]["vllm"]["sha256"] == sha256(wheel)


def test_the_hashes_in_a_requirements_file_are_honoured(team):
    team.folder.mkdir()
    requirements = team.folder / "requirements.txt"
    requirements.write_text(f"pixels==1 --hash=sha256:{'0' * 64}", "utf-16")
    with pytest.raises(ToolError, match="gives hashes for pixels"):
        team.lock(requirements=[requirements.name])
    requirements.write_text(f"pixels==1 --hash=sha256:{sha256(next(team.index.glob('pixels-*')))}")
    team.lock()
    assert team.versions("additions") == {"pixels": "1"}


def test_a_second_device_is_kept_up_to_date_too(team):
    team.lock(packages=["pixels"])
    team.lock(only="cpu")
    team.lock(packages=["vision"], only="cuda")
    with pytest.raises(ToolError, match="out of date"):
        check.check(team.file, None)
    team.lock()
    assert "vision" in team.versions("additions", "cpu-pypi")


def test_a_constraints_file_limits_a_version_and_adds_nothing(team):
    make_wheel(team.index, "pixels", "2")
    team.folder.mkdir()
    (team.folder / "requirements.txt").write_text("-c limits.txt\nvision")
    (team.folder / "limits.txt").write_text("pixels<2\nplots<9")
    team.lock(requirements=["requirements.txt"])
    assert team.versions("additions") == {"pixels": "1", "vision": "1"}
    (team.folder / "limits.txt").write_text("pixels>=2")
    with pytest.raises(ToolError, match="`requirements` changed"):
        check.check(team.file, None)


def edit(name, pattern, new=""):
    def damage(folder):
        text, count = re.subn(pattern, new, (folder / name).read_text(), count=1, flags=re.MULTILINE)
        assert count
        (folder / name).write_text(text)

    return damage


def delete(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def conflict(name):
    return edit(name, r"\A(.*\n)(.*\n)", r"\1<<<<<<< HEAD\n\2||||||| base\nold\n=======\n\2>>>>>>> other\n")


def to_format_1(folder):
    record = json.loads((folder / "vllm-image.json").read_text())
    del record["pins"], record["digest"], record["inputs"]["constraints"]
    del record["upgraded"], record["stock"], record["inputs"]["latest"]
    (folder / "vllm-image.json").write_text(json.dumps(record | {"format": 1}, indent=2) + "\n")


ENTRY = r"^{}==.*\n(?: .*\n)*"
# Each with its message, and whether a lock of format 1 can show it.
DAMAGES = [
    (conflict("additions.txt"), r"additions\.txt, line 2, has a merge conflict", True),
    (conflict("runtime.txt"), r"runtime\.txt, line 2, has a merge conflict", True),
    (conflict("vllm-image.json"), r"vllm-image\.json, line 2, has a merge conflict", True),
    (conflict("../release.json"), r"release\.json(, line 2, has a merge conflict| is damaged)", True),
    (delete("additions.txt"), r"additions\.txt is missing", True),
    (delete("test.txt"), r"test\.txt is missing", True),
    (delete("build/acme.txt"), r"acme\.txt is missing", True),
    (delete("../release.json"), r"release\.json is missing", True),
    (delete("vllm-image.json"), r"vllm-image\.json is missing", True),
    (edit("vllm-image.json", r"\A", "[" * 100_000), r"vllm-image\.json is damaged", True),
    (edit("additions.txt", ENTRY.format("vision")), "lacks its entry for vision", True),
    (edit("additions.txt", ENTRY.format("pixels")), "lacks its entry for pixels", False),
    (edit("additions.txt", "vision==1", "vision==0.5"), "vision that was edited|has vision 0.5", True),
    (edit("additions.txt", r"sha256:\w{8}", "sha256:00000000"), "pixels that was edited", False),
    (
        edit("additions.txt", r"\Z", f"pixels==0.5 --hash=sha256:{'0' * 64}"),
        "pins pixels a second time",
        True,
    ),
    (edit("../release.json", r'"sha256": "\w{8}', '"sha256": "00000000'), "edited, or merged", False),
]


@pytest.fixture
def locked(team):
    make_project(team.folder / "acme", "acme")
    team.lock(packages=["vision>=1", "./acme"])
    return team.file.lock / RELEASE / "cuda"


@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_lock_fails_the_check_and_a_plain_build(team, locked, version):
    if version == 1:
        to_format_1(locked)
    check.check(team.file, None)
    whole = {name: data.decode() for name, data in store.contents(team.file.lock).items()}
    for damage, message, in_format_1 in DAMAGES:
        if version == 2 or in_format_1:
            damage(locked)
            with pytest.raises(ToolError, match=message) as caught:
                check.check(team.file, None)
            assert "`vllm-images lock" in caught.value.fix
            with pytest.raises(ToolError, match=message):
                read_additions(locked, "x86_64")
            store.write(team.file.lock, whole)


@pytest.mark.parametrize("chosen", [(0, 1, 2, 3, 5, 6), (4, 7), (11,), (13, 15), (8, 14), (9,)], ids=str)
def test_lock_repairs_the_damage_and_keeps_every_pin(team, locked, chosen):
    before = store.contents(team.file.lock)
    make_wheel(team.index, "pixels", "2")
    make_wheel(team.index, "setuptools", "81")
    for number in chosen:
        DAMAGES[number][0](locked)
    team.lock()
    assert store.contents(team.file.lock) == before


def test_an_edited_version_stays_and_gets_its_own_hashes(team, locked):
    wheel = make_wheel(team.index, "pixels", "2")
    make_wheel(team.index, "pixels", "3")
    edit("additions.txt", "pixels==1", "pixels==2")(locked)
    team.lock()
    assert read_additions(locked, "x86_64").pins["pixels"].hashes == (sha256(wheel),)


def test_a_damaged_model_lock_is_refused_and_repaired(team, tmp_path, monkeypatch, capsys):
    name = "vllm-image-model.json"
    with tiny_model.serve_hub(tiny_model.write_model(tmp_path / "tiny")) as hub:
        for variable, value in hub.environment.items():
            monkeypatch.setenv(variable, value)
        team.lock(model={"name": tiny_model.NAME})
        before = store.contents(team.file.lock)
        for damage, message, keeps_the_commit in [
            (conflict(name), "merge conflict", True),
            (edit(name, r'^ +"config\.json".*\n'), "was edited", True),
            (delete(name), "is missing", False),
        ]:
            damage(team.file.lock / "model")
            with pytest.raises(ToolError, match=message):
                check.check(team.file, None)
            capsys.readouterr()
            team.lock()
            assert store.contents(team.file.lock) == before
            assert keeps_the_commit == (f"none -> {hub.commit[:12]}" not in capsys.readouterr().err)


@pytest.mark.parametrize("resolution", [[], ["--ours"], ["--union"]])
def test_two_branches_of_a_lock_are_joined(team, tmp_path, resolution):
    team.lock(packages=["pixels"])
    base = shutil.copytree(team.file.lock, tmp_path / "base")
    team.lock(packages=["pixels", "plots"])
    theirs = team.file.lock.rename(tmp_path / "theirs")
    shutil.copytree(base, team.file.lock)
    make_wheel(team.index, "pixels", "2")
    team.lock(["pixels"], packages=["pixels"])
    for name in store.contents(base):
        subprocess.run(["git", "merge-file", *resolution, team.file.lock / name, base / name, theirs / name])
    write_image_file(team.folder, release=RELEASE, device="cuda", packages=["pixels", "plots"])
    with pytest.raises(
        ToolError, match="edited|lacks|damaged|second time" if resolution else "merge conflict"
    ):
        check.check(team.file, None)
    make_wheel(team.index, "pixels", "3")
    team.lock()
    assert team.versions("additions") == {"pixels": "2", "plots": "2"}


def test_a_folder_that_is_not_a_lock_is_left_alone(team):
    (team.folder / "vllm-image.lock").mkdir(parents=True)
    (team.folder / "vllm-image.lock/notes.txt").touch()
    with pytest.raises(ToolError, match="not a lock that this command wrote"):
        team.lock(packages=[])
