"""vllm-add with the real uv, a loopback index and a scratch environment."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from support.index import serve_index
from support.wheels import make_wheel
from vllm_tools.image.install.add import cli
from vllm_tools.image.install.add.install import Request, add
from vllm_tools.image.install.add.record import record_installed
from vllm_tools.image.install.guard import Target
from vllm_tools.image.verify.gate import run_checks
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec import changes
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Pin, read_image_lock

TRITON_URL = "https://example.com/triton-3.8.1%2Bcpu-cp312-abi3-linux_x86_64.whl"
IN_THE_IMAGE = {
    "torch": ("2.0+cpu", ["numpy"]),
    "numpy": ("1.0", []),
    "triton": ("3.8.1+cpu", []),  # A stand-in.
    "vllm": (
        "0.35.0+cpu",
        [
            "torch==2.0+cpu",
            f"triton @ {TRITON_URL}",
            "numpy<3",
            'leaf<2; extra == "audio"',
            'openai-harmony; extra == "audio"',
        ],
    ),
}
ON_THE_INDEX = {
    "leaf==1.0": [],
    "leaf==2.0": [],
    "numpy==1.0": [],
    "numpy==2.0": [],
    "numpy==3.0": [],
    "capped==1.0": ["numpy<1"],
    "lmcache==0.3": [],
    "lmcache==0.5": ["numpy<1"],
    "pair==1.0": ["leaf==1.0", "triton"],
    "pair==2.0": ["leaf==2.0", "triton"],
    "nvidia-nccl-cu12==1.0": [],
    "boost==1.0": ["nvidia-nccl-cu12"],
    "torch==2.0": ["triton==3.8.0"],
    "torch==3.0": ["numpy>=2"],
    "triton==3.8.0": [],
    "vllm==0.36.0": [],
    "openai-harmony==1.0": [],
    "plugin==1.0": ["vllm==0.35.0", "torch", "leaf"],
    "future-plugin==1.0": ["vllm>=0.36"],
    "flexible==1.0": ["torch>=2"],
    "flexible==2.0": ["torch>=3"],
    "app==1.0": ["middle", "torch"],
    "middle==1.0": ['torch>=3; sys_platform == "linux"'],
    "greedy==1.0": ["triton==3.8.0"],
    "kernels==1.0": ["triton"],
    "chat==1.0": ["gpt-oss"],
    "gpt-oss==1.0": ["openai-harmony"],
}


def module(name):
    return {f"{name.replace('-', '_')}/__init__.py": ""}


class Scratch:
    """An environment laid out like an image's."""

    def __init__(self, root, without=()):
        self.target = target = Target(root)
        venv.create(target.venv, symlinks=True)
        (root / "usr/local/bin").mkdir(parents=True)
        (root / "usr/local/bin/uv").symlink_to(find_uv_bin())
        self.python, self.site = target.venv / "bin/python", target.site
        self.lock, self.image_json = target.lock, target.image_json
        packages = {name: entry for name, entry in IN_THE_IMAGE.items() if name not in without}
        for name, (version, requires) in packages.items():
            with zipfile.ZipFile(make_wheel(root / "wheels", name, version, module(name), requires)) as wheel:
                wheel.extractall(self.site)
        self.lock.mkdir(parents=True)
        (self.lock / "runtime.txt").write_text("".join(f"{name}=={packages[name][0]}\n" for name in packages))
        facts = {"format": 1, "device": "cpu", "release": "0.35.0", "sources": "upstream", "arch": "x86_64"}
        self.image_json.write_text(
            json.dumps(facts | {"left_out": {"openai-harmony": "overwrites oss-harmony"}})
        )

    def add(self, *requirements, files=(), **options):
        request = Request(list(requirements), list(files), **options)
        return {pin.name: pin.version for pin in add(request, self.target)}

    def uv(self, *arguments):
        """A change that vllm-add does not know of."""
        subprocess.run(["uv", "pip", *arguments, "--python", self.python, "--no-cache", "-q"], check=True)

    def record(self, override=False):
        pins, removed = record_installed(self.target, override)
        return {pin.name: pin.version for pin in pins} | dict.fromkeys(removed)

    def refusal(self, *requirements, **options):
        before = self.contents()
        with pytest.raises(ToolError) as caught:
            self.add(*requirements, **options)
        assert self.contents() == before
        return caught.value

    def contents(self):
        files = [*self.site.rglob("*"), *self.lock.iterdir()]
        return {path: path.read_bytes() for path in files if path.is_file()}

    def faults(self, status="fault"):
        findings = run_checks(Environment([self.site], self.image_json, self.lock))
        return [finding for finding in findings if finding.status == status]

    def failed(self):
        return [finding.check for finding in self.faults()]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    for pin, requires in ON_THE_INDEX.items():
        name, version = pin.split("==")
        make_wheel(folder, name, version, module(name), requires)
    return folder


@pytest.fixture(autouse=True)
def index(wheels, monkeypatch):
    for name in ("UV_NO_CACHE", "UV_CACHE_DIR"):  # The guard sets these, and the test's end restores them.
        monkeypatch.setenv(name, "")
    for name in list(os.environ):
        if name.startswith(("UV_", "UNPROTECT")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{Path(find_uv_bin()).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    with serve_index(wheels) as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
        yield url


@pytest.fixture
def image(tmp_path):
    return Scratch(tmp_path / "an image")


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_plugin_for_vllm_is_installed_compiled_and_locked(image, index, wheels):
    before = image.contents()
    assert image.add("plugin") == {"leaf": "2.0", "plugin": "1.0"}
    assert before.items() <= image.contents().items()
    assert list(image.site.glob("plugin/__pycache__/__init__.*.pyc"))
    digest = sha256(wheels / "plugin-1.0-py3-none-any.whl")
    assert Pin("plugin", "1.0", (digest,), file="added.txt") in read_image_lock(image.lock)
    assert image.faults() == []
    assert not [request for request in index.requests if re.search("(torch|vllm)-", request.path)]


def test_a_second_addition_keeps_the_first(image):
    image.add("leaf==1.0")
    assert image.add("plugin") == {"plugin": "1.0"}
    assert image.add("plugin", "torch") == {}
    assert image.faults() == []
    assert "pass --upgrade" in image.refusal("leaf>1").fix


def test_an_older_version_that_fits_the_pins_is_chosen(image):
    assert image.add("flexible") == {"flexible": "1.0"}


def test_an_extra_of_an_installed_package_works_without_what_is_left_out(image):
    assert image.add("vllm[audio]") == {"leaf": "1.0"}


def test_replacing_torch_is_refused_with_the_chain_at_fault(image):
    cause = image.refusal("app").cause
    assert all(words in cause for words in ("replace torch 2.0+cpu", "app", "middle", ">=3"))


@pytest.mark.parametrize(
    ("requirement", "replaced"),
    [
        ("capped", "numpy 1.0"),
        ("greedy", "triton 3.8.1+cpu"),
        ("future-plugin", "vllm 0.35.0+cpu"),
        ("torch==9.0", "torch 2.0+cpu"),
    ],
)
def test_a_conflict_names_the_installed_package(image, requirement, replaced):
    assert f"would replace {replaced}" in image.refusal(requirement).cause


def test_a_wheel_file_cannot_replace_a_package(image, wheels):
    assert "would replace numpy 1.0" in image.refusal(str(wheels / "numpy-2.0-py3-none-any.whl")).cause


def test_an_override_in_the_environment_cannot_replace_a_package(image, wheels, tmp_path, monkeypatch):
    (tmp_path / "overrides.txt").write_text(f"numpy @ {(wheels / 'numpy-2.0-py3-none-any.whl').as_uri()}")
    monkeypatch.setenv("UV_OVERRIDE", str(tmp_path / "overrides.txt"))
    assert "would replace numpy 1.0" in image.refusal("numpy").cause


def test_a_left_out_package_is_refused_with_its_reason_and_the_advice_works(image, capsys):
    error = image.refusal("chat")
    assert "add openai-harmony: overwrites oss-harmony" in error.cause
    assert "pass --upgrade" in error.fix
    assert image.add("chat", upgrade=True) == {"chat": "1.0", "gpt-oss": "1.0"}
    assert "gpt-oss asks for openai-harmony, which is not installed" in capsys.readouterr().err
    assert image.add("chat", "leaf") == {"leaf": "2.0"}
    assert image.faults() == []


def test_triton_cpu_satisfies_a_need_for_triton_and_the_generic_wheel_never_does(image, tmp_path):
    assert image.add("kernels") == {"kernels": "1.0"}
    error = Scratch(tmp_path / "bare", without=["triton"]).refusal("kernels")
    assert "add triton" in error.cause
    assert "--wheelhouse" in error.fix


@pytest.mark.parametrize("upgrade", [False, True])
def test_a_dependency_by_url_is_locked_and_blocks_no_later_addition(image, tmp_path, upgrade):
    private = make_wheel(tmp_path / "private", "leaf", "1.0", {"private_leaf.py": ""})
    gpt_oss = make_wheel(tmp_path, "gpt-oss", "1.0", requires=[f"leaf @ {private.as_uri()}"])
    assert image.add(str(gpt_oss), upgrade=upgrade) == {"gpt-oss": "1.0", "leaf": "1.0"}
    assert Pin("leaf", "1.0", (sha256(private),), file="added.txt") in read_image_lock(image.lock)
    private.unlink()
    assert image.add("chat", upgrade=upgrade) == {"chat": "1.0"}
    assert image.faults() == []


def test_a_wheel_that_needs_only_installed_packages_needs_no_index(image, tmp_path, monkeypatch):
    with serve_index(tmp_path) as stopped:
        monkeypatch.setenv("UV_DEFAULT_INDEX", stopped)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    assert image.add(str(make_wheel(tmp_path, "mine", "1", requires=["vllm", "numpy"]))) == {"mine": "1"}
    assert "Failed to fetch" in image.refusal("leaf").cause


def test_an_unknown_extra_is_named(image, capsys):
    image.add("leaf[typo]")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "does not have an extra named `typo`" in warning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(image, tmp_path, encoding):
    file = tmp_path / "my packages.txt"
    file.write_text("Leaf == 1.0  # für später\n\nflexible", encoding=encoding, newline="\r\n")
    assert image.add(files=[file]) == {"leaf": "1.0", "flexible": "1.0"}


def test_an_empty_file_asks_no_index(image, index, tmp_path):
    (tmp_path / "with.txt").touch()
    assert image.add(files=[tmp_path / "with.txt"]) == {}
    assert index.requests == []


def test_every_hash_of_an_entry_counts(image, wheels, tmp_path):
    digests = [sha256(wheels / "leaf-1.0-py3-none-any.whl"), "1" * 64, "2" * 64, "3" * 64]
    (file := tmp_path / "compiled.txt").write_text(" \\\n    --hash=sha256:".join(["leaf==1.0", *digests]))
    assert image.add(files=[file]) == {"leaf": "1.0"}
    assert Pin("leaf", "1.0", (digests[0],), file="added.txt") in read_image_lock(image.lock)


def test_of_several_files_the_installed_one_is_locked(image, tmp_path, monkeypatch):
    tags = ("py3-none-any", f"py3-none-linux_{os.uname().machine}", "py3-none-win_amd64")
    files = [make_wheel(tmp_path / "index", "many", "1", {"many.py": f"# {tag}"}, tag=tag) for tag in tags]
    with serve_index(tmp_path / "index") as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
        image.add("many")
    assert Pin("many", "1", (sha256(files[1]),), file="added.txt") in read_image_lock(image.lock)
    assert (image.site / "many.py").read_text() == f"# {tags[1]}"


@pytest.mark.parametrize("entry", ["leaf", "{wheel}", "leaf @ {url}", "plugin\n-c limits.txt"])
def test_a_wrong_hash_stops_each_kind_of_entry(image, index, wheels, tmp_path, entry):
    wheel, wrong = wheels / "leaf-2.0-py3-none-any.whl", f" --hash=sha256:{'0' * 64}"
    (tmp_path / "limits.txt").write_text(f"leaf{wrong}")
    text = entry.format(wheel=wheel, url=f"{index.root}/{wheel.name}")
    (tmp_path / "file.txt").write_text(text if "-c" in entry else text + wrong)
    assert "Hash mismatch" in image.refusal(files=[tmp_path / "file.txt"]).cause


def test_hashes_in_a_file_are_enforced(image, wheels, tmp_path):
    file = tmp_path / "requirements.txt"
    file.write_text(f"leaf==1.0 \\\n    --hash=sha256:{'0' * 64}\n")
    assert "Hash mismatch" in image.refusal(files=[file]).cause
    file.write_text(f"leaf==1.0 \\\n    --hash=sha256:{sha256(wheels / 'leaf-1.0-py3-none-any.whl')}\n")
    assert image.add(files=[file]) == {"leaf": "1.0"}


@pytest.mark.parametrize("algorithm", ["sha384", "sha512"])
def test_another_kind_of_hash_is_enforced_and_locked(image, wheels, tmp_path, algorithm):
    file = tmp_path / "requirements.txt"
    digest = hashlib.new(algorithm, (wheels / "leaf-1.0-py3-none-any.whl").read_bytes()).hexdigest()
    file.write_text(f"leaf==1.0 --hash={algorithm}:{digest[::-1]}")
    assert "Hash mismatch" in image.refusal(files=[file]).cause
    file.write_text(f"leaf==1.0 --hash={algorithm}:{digest}")
    assert image.add(files=[file]) == {"leaf": "1.0"}
    assert image.add("plugin") == {"plugin": "1.0"}
    assert f"leaf==1.0 --hash={algorithm}:{digest}\n" in (image.lock / "added.txt").read_text()
    assert image.faults() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("leaf\n" * 30_000, "too long", id="lines"),
        pytest.param("#" * 9_000_000, "too long", id="bytes"),
        pytest.param("-r 1.txt", "nested deeper", id="includes"),
        pytest.param(
            f"leaf; {'(' * 2000}os_name == 'a'{')' * 2000}", "nested too deeply|not a req", id="marker"
        ),
        pytest.param(f"lock-version = '1.0'\na = {'[' * 5000}", "nested too deeply", id="pylock"),
        pytest.param(
            "<<<<<<< HEAD\nleaf\n=======\n>>>>>>> b\n", "line 1, has a merge conflict", id="conflict"
        ),
    ],
)
def test_an_absurd_file_is_refused(image, tmp_path, text, message):
    for number in range(1, 60):
        (tmp_path / f"{number}.txt").write_text(f"-r {number + 1}.txt")
    (tmp_path / "0.txt").write_text(text)
    assert re.search(message, image.refusal(files=[tmp_path / "0.txt"]).cause)


def test_a_local_wheel_by_relative_path(image, tmp_path, monkeypatch):
    wheel = make_wheel(tmp_path / "my wheels", "My_Plugin", "0.1", module("mine"), ["vllm", "leaf"])
    monkeypatch.chdir(tmp_path)
    assert image.add(f"./my wheels/{wheel.name}") == {"my-plugin": "0.1", "leaf": "2.0"}
    assert image.faults() == []


def test_a_private_index_named_in_a_file_leaves_no_password_behind(image, tmp_path):
    make_wheel(tmp_path / "private", "secret-sauce", "1.0", module("sauce"))
    file = tmp_path / "requirements.txt"
    with serve_index(tmp_path / "private", hashes=False, auth=("me", "hunter2")) as url:
        file.write_text(f"--extra-index-url {url.replace('//', '//me:mistyped@')}\nsecret-sauce\n")
        cause = image.refusal(files=[file]).cause
        assert "401" in cause
        assert "mistyped" not in cause
        file.write_text(f"--extra-index-url {url.replace('//', '//me:hunter2@')}\nsecret-sauce\n")
        assert image.add(files=[file]) == {"secret-sauce": "1.0"}
    assert not [path for path, data in image.contents().items() if b"hunter2" in data]


def source_tree(folder):
    """A project whose build backend hands over a finished wheel."""
    wheel = make_wheel(folder, "built", "1.0", module("built"))
    (folder / "pyproject.toml").write_text(
        '[project]\nname = "built"\nversion = "1.0"\n'
        '[build-system]\nrequires = ["leaf"]\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    (folder / "backend.py").write_text(
        "import leaf, shutil\n"
        "def build_wheel(folder, *_, **__):\n"
        f"    shutil.copy({wheel.name!r}, folder)\n"
        f"    return {wheel.name!r}\n"
    )
    return folder


def test_an_sdist_is_built_apart_and_its_own_hash_is_locked(image, tmp_path):
    sdist = tmp_path / "built-1.0.tar.gz"
    with tarfile.open(sdist, "w:gz") as archive:
        archive.add(source_tree(tmp_path / "source"), "built-1.0")
    assert image.add(str(sdist)) == {"built": "1.0"}
    assert Pin("built", "1.0", (sha256(sdist),), file="added.txt") in read_image_lock(image.lock)
    assert image.faults() == []


def test_a_folder_is_refused(image, tmp_path):
    assert "uv build --wheel" in image.refusal(str(source_tree(tmp_path / "source"))).fix


@pytest.mark.parametrize(("requirement", "message"), [("absent", "was not found"), ("leaf=1", "operator")])
def test_a_bad_requirement_gets_uvs_reason(image, requirement, message):
    assert message in image.refusal(requirement).cause


def test_a_missing_file_is_named(image, tmp_path):
    error = image.refusal(files=[tmp_path / "absent.txt"])
    assert "absent.txt" in error.cause
    assert "path" in error.fix


def test_an_upgrade_stays_within_what_vllm_allows(image, wheels):
    assert "--upgrade," in image.refusal("numpy>1").fix
    assert image.add("numpy", "torch", "vllm", upgrade=True) == {"numpy": "2.0"}
    assert [pin for pin in read_image_lock(image.lock) if pin.name == "numpy"] == [
        Pin("numpy", "2.0", (sha256(wheels / "numpy-2.0-py3-none-any.whl"),), file="added.txt")
    ]
    assert changes.read_changes(image.lock) == {"numpy": changes.Change("1.0", "2.0")}
    assert image.faults() == image.faults("warning") == []
    assert image.add(str(wheels / "numpy-1.0-py3-none-any.whl"), upgrade=True) == {"numpy": "1.0"}
    assert image.faults() == []


def test_an_upgrade_moves_what_it_must_and_brings_no_triton(tmp_path, capsys):
    image = Scratch(tmp_path, without=["triton"])
    assert image.add("pair==1.0", upgrade=True) == {"pair": "1.0", "leaf": "1.0"}
    assert image.add("pair", upgrade=True) == {"pair": "2.0", "leaf": "2.0"}
    assert "pair asks for triton, which is not installed" in capsys.readouterr().err
    assert [line for fault in image.faults() for line in fault.details if "pair" in line] == []
    assert "no CPU backend" in image.refusal("triton", upgrade=True).cause


def test_an_upgrade_leaves_a_wheel_with_a_wrong_tag_alone(image):
    (wheel,) = image.site.glob("numpy-*/WHEEL")
    wheel.write_text(wheel.read_text().replace("py3-none-any", "cp36-cp36m-manylinux2010_x86_64"))
    assert image.add("leaf", upgrade=True) == {"leaf": "2.0"}
    assert image.add("plugin", "numpy") == {"plugin": "1.0"}


def test_an_override_goes_beyond_the_range_and_is_named_until_it_is_undone(image):
    error = image.refusal("numpy==3.0", upgrade=True)
    assert "numpy<3" in error.cause
    assert "--override" in error.fix
    assert image.add("numpy==3.0", override=True) == {"numpy": "3.0"}
    assert image.add("flexible", "vllm") == {"flexible": "1.0"}
    assert image.add("plugin", upgrade=True) == {"plugin": "1.0", "leaf": "2.0"}
    assert image.faults() == []
    (warning,) = image.faults("warning")
    assert warning.details == ["vllm 0.35.0+cpu needs numpy<3, and 3.0 is installed"]
    assert changes.label(changes.read_changes(image.lock)) == "numpy==3.0"
    assert image.add("numpy", upgrade=True) == {"numpy": "2.0"}
    assert changes.notices(changes.read_changes(image.lock)) == image.faults("warning") == []


def test_an_override_can_keep_a_version_that_a_new_package_rules_out(image):
    assert image.add("capped", "numpy==1.0", override=True) == {"capped": "1.0"}
    assert image.faults() == []
    assert image.faults("warning")[0].details == ["capped 1.0 needs numpy<1, and 1.0 is installed"]


def test_an_lmcache_that_vllm_cannot_import_is_added_only_by_its_version(image):
    error = image.refusal("lmcache")
    assert "--extra lmcache" in error.fix
    assert "lmcache==0.3" in error.fix
    assert image.add("lmcache==0.3") == {"lmcache": "0.3"}


def test_an_upgrade_is_not_held_by_a_range_that_an_extra_ignores(image):
    image.uv("install", "--no-deps", "lmcache==0.5")
    (image.lock / "extras.txt").write_text("lmcache==0.5\n")
    image.image_json.write_text(
        json.dumps(json.loads(image.image_json.read_text()) | {"extras": ["lmcache"]})
    )
    assert image.add("leaf", upgrade=True) == {"leaf": "2.0"}
    assert image.add("numpy", upgrade=True) == {"numpy": "2.0"}
    assert image.faults() == []


@pytest.mark.parametrize("mode", ["upgrade", "override"])
def test_a_protected_package_changes_only_with_the_switch(image, wheels, mode):
    for requirement in ("app", "torch==3.0", str(wheels / "torch-3.0-py3-none-any.whl")):
        assert "UNPROTECT=torch " in image.refusal(requirement, **{mode: True}).fix


def test_the_switch_is_recorded_and_named(image, monkeypatch):
    assert "UNPROTECT=torch and pass --override" in image.refusal("torch==3.0").fix
    monkeypatch.setenv("UNPROTECT", "torch")
    assert image.add("torch==3.0", override=True) == {"torch": "3.0", "numpy": "2.0"}
    assert image.faults() == []
    assert [finding.check for finding in image.faults("warning")] == ["lock", "dependencies"]


def test_a_wheel_of_nvidias_is_added_only_on_purpose(image, monkeypatch):
    assert "add nvidia-nccl-cu12" in image.refusal("boost").cause
    monkeypatch.setenv("UNPROTECT", "nvidia-nccl-cu12")
    assert len(image.add("boost")) == 2
    assert image.faults() == []


def test_what_another_installer_did_is_recorded_so_that_the_gate_passes(image):
    image.add("flexible")
    image.uv("install", "leaf", "numpy==2.0")
    image.uv("uninstall", "flexible")
    (fault,) = image.faults()
    assert "vllm-add --record" in fault.fix
    assert image.record() == {"leaf": "2.0", "numpy": "2.0", "flexible": None}
    assert (image.faults(), image.record()) == ([], {})
    assert set(changes.read_changes(image.lock)) == {"leaf", "numpy"}


def test_recording_an_unmet_requirement_takes_an_override(image):
    image.uv("uninstall", "numpy")
    assert image.record() == {"numpy": None}
    (fault,) = image.faults()
    assert "vllm-add --record --override" in fault.fix
    image.record(override=True)
    assert image.faults() == []
    assert image.add("leaf", upgrade=True) == {"leaf": "2.0"}
    image.uv("install", "numpy==3.0")
    image.record()
    assert image.failed() == ["dependencies"]


def test_a_protected_change_is_neither_recorded_nor_passed_without_the_switch(image, monkeypatch):
    image.uv("install", "--no-deps", "torch==3.0", "numpy==2.0")
    before = image.contents()
    with pytest.raises(ToolError, match=r"torch: the lock has 2.0\+cpu, and 3.0 is installed"):
        image.record(override=True)
    assert image.contents() == before
    monkeypatch.setenv("UNPROTECT", "torch")
    image.record(override=True)
    assert image.failed() == []
    recorded = changes.read_changes(image.lock)
    changes.write_changes(recorded | {"torch": recorded["torch"]._replace(unprotected=False)}, image.lock)
    assert image.failed() == ["lock"]
    (image.lock / changes.FILE).write_text("{")
    assert {"image-record", "lock"} <= set(image.failed())


def test_a_constraint_limits_a_version_and_asks_for_nothing(image, tmp_path):
    (file := tmp_path / "my constraints.txt").write_text("leaf<2\nflexible==1.0\nnumpy<2\n")
    assert image.add("plugin", constraints=[file]) == {"plugin": "1.0", "leaf": "1.0"}
    assert image.add("numpy", constraints=[file], upgrade=True) == {}


@pytest.mark.parametrize("upgrade", [False, True])
def test_a_files_no_index_is_obeyed(image, index, tmp_path, upgrade):
    make_wheel(tmp_path / "folder", "leaf", "2.0", {"leaf/from_the_folder.py": ""})
    (tmp_path / "options.txt").write_text("--no-index\n--find-links ./folder\n")
    (tmp_path / "packages.txt").write_text("-r options.txt\nleaf\n")
    assert image.add(files=[tmp_path / "packages.txt"], upgrade=upgrade) == {"leaf": "2.0"}
    assert (image.site / "leaf/from_the_folder.py").exists()
    assert index.requests == []


def test_each_entry_keeps_its_own_hashes(image, wheels, tmp_path):
    file, right = tmp_path / "requirements.txt", sha256(wheels / "leaf-1.0-py3-none-any.whl")
    entries = 'leaf==1.0 ; python_version >= "3" --hash=sha256:{}\nleaf==2.0 ; python_version < "3" --hash=sha256:{}\n'
    file.write_text(entries.format("0" * 64, right))
    assert "Hash mismatch" in image.refusal(files=[file]).cause
    file.write_text(f"leaf --hash=sha256:{right}\nleaf --hash=sha256:{'0' * 64}\n")
    assert "leaf have no hash in common" in image.refusal(files=[file]).cause
    file.write_text(entries.format(right, "0" * 64))
    assert image.add(files=[file]) == {"leaf": "1.0"}
    assert Pin("leaf", "1.0", (right,), file="added.txt") in read_image_lock(image.lock)


def test_a_pylock_installs_this_machines_files_and_enforces_their_hashes(image, index, wheels, tmp_path):
    def package(name, version, *files, marker="os_name != ''"):
        head = f'[[packages]]\nname = "{name}"\nversion = "{version}"\nmarker = "{marker}"\n'
        return f"{head}wheels = [{', '.join(files)}]\n"

    def file(key, location, digest="0"):
        return f'{{ {key} = "{location}", hashes = {{ sha256 = "{digest}" }} }}'

    leaf, mine = wheels / "leaf-1.0-py3-none-any.whl", make_wheel(tmp_path / "my wheels", "mine", "1")
    text = "\n".join(
        [
            'lock-version = "1.0"\ndefault-groups = ["main"]\n',
            package(
                "leaf",
                "1.0",
                file("url", "x/leaf-1.0-py3-none-win32.whl"),
                file("url", f"{index.root}/{leaf.name}", sha256(leaf)),
            ),
            package(
                "mine",
                "1",
                file("path", f"my wheels/{mine.name}", sha256(mine)),
                marker="'main' in dependency_groups",
            ),
            package("torch", "2.0", file("url", f"{index.root}/torch-2.0-py3-none-any.whl")),
            package("windows-only", "1", marker="os_name == 'nt'"),
            package("optional", "1", marker="'gui' in extras"),
        ]
    )
    lock = tmp_path / "pylock.toml"
    lock.write_text(text.replace(sha256(leaf), "0" * 64))
    assert "mismatch" in image.refusal(files=[lock]).cause
    for old, new, message in (
        ('"1.0"\ndefault', '"2.0"\ndefault', "lock-version 2.0"),
        ("== 'nt'", "!= 'nt'", "no file"),
        ("]]", "]", "line 4"),
    ):
        lock.write_text(text.replace(old, new))
        assert message in image.refusal(files=[lock]).cause
    lock.write_text(text, newline="\r\n")
    assert image.add(files=[lock]) == {"leaf": "1.0", "mine": "1"}
    assert image.faults() == []


def test_the_command_needs_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 2000)
    monkeypatch.setattr(sys, "argv", ["vllm-add", "leaf"])
    with pytest.raises(ToolError, match="must run as root"):
        cli.main()
