"""vllm-add with the real uv, a loopback index and a scratch environment."""

import hashlib
import json
import os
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
from vllm_tools.add import cli
from vllm_tools.add.image import Image
from vllm_tools.add.install import add
from vllm_tools.add.request import Request
from vllm_tools.errors import ToolError
from vllm_tools.facts import Pin, read_facts, read_lock
from vllm_tools.gate import run_checks
from vllm_tools.gate.environment import Environment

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
    "greedy==1.0": ["numpy>=2", "triton==3.8.0"],
    "kernels==1.0": ["triton"],
    "chat==1.0": ["gpt-oss"],
    "gpt-oss==1.0": ["openai-harmony"],
}


def module(name):
    return {f"{name.replace('-', '_')}/__init__.py": ""}


class Scratch:
    """An environment laid out like an image's."""

    def __init__(self, root, without=()):
        venv.create(root / "venv", symlinks=True)
        self.python = root / "venv/bin/python"
        self.site = next(root.glob("venv/lib/*/site-packages"))
        self.lock, self.image_json = root / "lock", root / "image.json"
        packages = {name: entry for name, entry in IN_THE_IMAGE.items() if name not in without}
        for name, (version, requires) in packages.items():
            with zipfile.ZipFile(make_wheel(root / "wheels", name, version, module(name), requires)) as wheel:
                wheel.extractall(self.site)
        self.lock.mkdir()
        (self.lock / "runtime.txt").write_text("".join(f"{name}=={packages[name][0]}\n" for name in packages))
        facts = {"format": 1, "device": "cpu", "release": "0.35.0", "sources": "upstream", "arch": "x86_64"}
        self.image_json.write_text(
            json.dumps(facts | {"left_out": {"openai-harmony": "overwrites oss-harmony"}})
        )

    def add(self, *requirements, files=(), later=()):
        image = Image(self.python, self.site, self.lock, read_facts(self.image_json), list(later))
        return {pin.name: pin.version for pin in add(Request(list(requirements), list(files)), image)}

    def refusal(self, *requirements, **options):
        before = self.contents()
        with pytest.raises(ToolError) as caught:
            self.add(*requirements, **options)
        assert self.contents() == before
        return caught.value

    def contents(self):
        files = [*self.site.rglob("*"), *self.lock.iterdir()]
        return {path: path.read_bytes() for path in files if path.is_file()}

    def faults(self):
        findings = run_checks(Environment([self.site], self.image_json, self.lock))
        return [finding for finding in findings if finding.status == "fault"]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    for pin, requires in ON_THE_INDEX.items():
        name, version = pin.split("==")
        make_wheel(folder, name, version, module(name), requires)
    return folder


@pytest.fixture(autouse=True)
def index(wheels, monkeypatch):
    for name in list(os.environ):
        if name.startswith("UV_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{Path(find_uv_bin()).parent}{os.pathsep}{os.environ['PATH']}")
    with serve_index(wheels) as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
        yield url


@pytest.fixture
def image(tmp_path):
    return Scratch(tmp_path / "an image")


def sha256(path):
    return f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


def test_a_plugin_for_vllm_is_installed_compiled_and_locked(image, index, wheels):
    before = image.contents()
    assert image.add("plugin") == {"leaf": "2.0", "plugin": "1.0"}
    assert before.items() <= image.contents().items()
    assert list(image.site.glob("plugin/__pycache__/__init__.*.pyc"))
    digest = sha256(wheels / "plugin-1.0-py3-none-any.whl")
    assert Pin("plugin", "1.0", (digest,), "added.txt") in read_lock(image.lock)
    assert image.faults() == []
    assert not [request for request in index.requests if "torch" in request.path or "vllm" in request.path]


def test_a_second_addition_keeps_the_first(image):
    image.add("leaf==1.0")
    assert image.add("plugin") == {"plugin": "1.0"}
    assert image.add("plugin", "torch") == {}
    assert image.faults() == []
    assert "--upgrade-package leaf==2.0" in image.refusal("leaf>1").fix


def test_an_older_version_that_fits_the_pins_is_chosen(image):
    assert image.add("flexible") == {"flexible": "1.0"}


def test_an_extra_of_an_installed_package_works_without_what_is_left_out(image):
    assert image.add("vllm[audio]") == {"leaf": "1.0"}


def test_replacing_torch_is_refused_with_the_chain_at_fault(image):
    error = image.refusal("app")
    assert error.cause.splitlines() == [
        "this would replace torch 2.0+cpu",
        "  your request -> app 1.0 -> middle 1.0 -> torch 3.0",
    ]
    assert "`vllm-images lock 0.35.0 --upgrade-package torch==3.0`" in error.fix


def test_every_conflict_is_named_in_one_run(image):
    error = image.refusal("greedy")
    assert "greedy 1.0 -> numpy 2.0" in error.cause
    assert "greedy 1.0 -> triton 3.8.0" in error.cause
    assert "--upgrade-package numpy==2.0" in error.fix
    assert "--upgrade-package triton==3.8.0" in error.fix
    assert "wheel of triton in the wheelhouse" in error.fix


def test_another_vllm_is_a_matter_of_the_release(image):
    error = image.refusal("future-plugin")
    assert "future-plugin 1.0 -> vllm 0.36.0" in error.cause
    assert "--release 0.36.0" in error.fix


def test_a_conflict_with_a_version_that_the_index_lacks(image):
    error = image.refusal("torch==9.0")
    assert "would replace torch 2.0+cpu" in error.cause
    assert "--upgrade-package torch==9.0" in error.fix


def test_a_wheel_file_cannot_replace_a_package(image, wheels):
    assert "would replace numpy 1.0" in image.refusal(str(wheels / "numpy-2.0-py3-none-any.whl")).cause


def test_an_override_in_the_environment_cannot_replace_a_package(image, wheels, tmp_path, monkeypatch):
    (tmp_path / "overrides.txt").write_text(f"numpy @ {(wheels / 'numpy-2.0-py3-none-any.whl').as_uri()}")
    monkeypatch.setenv("UV_OVERRIDE", str(tmp_path / "overrides.txt"))
    assert "would replace numpy 1.0" in image.refusal("numpy").cause


def test_a_left_out_package_is_refused_with_its_reason(image):
    cause = image.refusal("chat").cause
    assert "chat 1.0 -> gpt-oss 1.0 -> openai-harmony 1.0: overwrites oss-harmony" in cause


def test_triton_cpu_satisfies_a_need_for_triton_and_the_generic_wheel_never_does(image, tmp_path):
    assert image.add("kernels") == {"kernels": "1.0"}
    error = Scratch(tmp_path / "bare", without=["triton"]).refusal("kernels", later=[Pin("triton", "3.8.0")])
    assert "kernels 1.0 -> triton 3.8.0" in error.cause
    assert "--wheelhouse" in error.fix


def test_before_vllm_is_installed_it_counts_as_present_and_later_pins_hold(tmp_path):
    image, later = Scratch(tmp_path, without=["vllm"]), [Pin("leaf", "1.0")]
    assert "--upgrade-package leaf==2.0" in image.refusal("leaf>=2", later=later).fix
    assert "--extra" in image.refusal("vllm[audio]").fix
    assert image.add("plugin", later=later) == {"leaf": "1.0", "plugin": "1.0"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(image, tmp_path, encoding):
    file = tmp_path / "my packages.txt"
    file.write_text("Leaf == 1.0  # für später\n\nflexible", encoding=encoding, newline="\r\n")
    assert image.add(files=[file]) == {"leaf": "1.0", "flexible": "1.0"}


def test_an_empty_file_asks_no_index(image, index, tmp_path):
    (tmp_path / "with.txt").touch()
    assert image.add(files=[tmp_path / "with.txt"]) == {}
    assert index.requests == []


def test_hashes_in_a_file_are_enforced(image, wheels, tmp_path):
    file = tmp_path / "requirements.txt"
    file.write_text(f"leaf==1.0 \\\n    --hash=sha256:{'0' * 64}\n")
    assert "Hash mismatch" in image.refusal(files=[file]).cause
    file.write_text(f"leaf==1.0 \\\n    --hash={sha256(wheels / 'leaf-1.0-py3-none-any.whl')}\n")
    assert image.add(files=[file]) == {"leaf": "1.0"}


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
    assert Pin("built", "1.0", (sha256(sdist),), "added.txt") in read_lock(image.lock)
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


def test_the_command_needs_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 2000)
    monkeypatch.setattr(sys, "argv", ["vllm-add", "leaf"])
    with pytest.raises(ToolError, match="must run as root"):
        cli.main()


def test_the_command_does_not_import_the_gate_until_it_runs_it():
    source = "import sys, vllm_tools.add.cli; sys.exit('vllm_tools.gate' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
