"""The gate's import check, in a real virtual environment whose Python reads PYTHONPATH and .pth files."""

import json
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import packaging
import pytest

import vllm_tools
from support.wheels import make_wheel
from vllm_tools.spec.findings import Finding

EXTENSION = sysconfig.get_config_var("EXT_SUFFIX")
NEVER_IMPORTED = "raise SystemExit('the gate imported this')"
OUR_CODE = [str(Path(package.__file__).parents[1]) for package in (vllm_tools, packaging)]
CHECK = """
import json, pathlib, sys
sys.path += sys.argv[1:]
from vllm_tools.image.verify.gate import Environment, imports
root = pathlib.Path(sys.prefix)
environment = Environment.current(root / "image.json", root / "lock")
print()
print(json.dumps([imports.check(environment)._asdict(), sorted(environment.installed)]))
"""


class Image:
    def __init__(self, root):
        self.root, self.app = root / "venv", root / "app"
        venv.create(self.root, symlinks=True)
        self.site = self.root / "lib/python{}.{}/site-packages".format(*sys.version_info)
        facts = {"format": 1, "device": "cpu", "release": "0.35.0", "sources": "pypi", "arch": "x86_64"}
        left_out = {"triton": "it has no CPU backend", "openai-harmony": "it overwrites oss-harmony"}
        (self.root / "image.json").write_text(json.dumps(facts | {"left_out": left_out}))
        self.install("vllm", "vllm/__init__.py", "vllm/logger.py", "vllm/_C.abi3.so", version="0.35.0+cpu")
        self.install("six", "six.py", "tests/__init__.py")
        self.install("protobuf", "google/protobuf/__init__.py", "google/protobuf/message.py")
        self.install("oss-harmony", "openai_harmony/__init__.py")

    def install(self, name, *paths, version="1.0", into=None):
        wheel = make_wheel(self.root / "wheels", name, version, dict.fromkeys(paths, NEVER_IMPORTED))
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(into or self.site)

    def check(self, **variables):
        command = [self.root / "bin/python", "-I", "-c", CHECK, *OUR_CODE]
        variables = {name: str(value) for name, value in variables.items()}
        done = subprocess.run(command, env=variables, cwd=self.root.parent, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        finding, self.installed = json.loads(done.stdout.splitlines()[-1])
        return Finding(**finding)

    def fault(self, **variables):
        finding = self.check(**variables)
        assert finding.status == "fault", finding
        (detail,) = finding.details
        return detail


@pytest.fixture
def image(tmp_path):
    return Image(tmp_path)


def put(path, text=NEVER_IMPORTED):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_the_users_own_modules_pass(image):
    for path in ("mine.py", "tests/__init__.py", "google/mine/__init__.py", "vllm/notes.txt", "json.py"):
        put(image.app / path)
    image.install("acme", "acme.py", into=image.app / "site-packages")
    assert (
        image.check(PYTHONPATH=f"{image.app}:{image.app}/site-packages:{image.site}:/absent").status == "ok"
    )
    assert "acme" not in image.installed


@pytest.mark.parametrize(
    ("other", "owner", "hidden"),
    [
        ("vllm/__init__.py", "vllm 0.35.0+cpu", "vllm/__init__.py"),
        ("vllm.py", "vllm 0.35.0+cpu", "vllm/__init__.py"),
        ("six.pyc", "six 1.0", "six.py"),
        ("google/protobuf/__init__.py", "protobuf 1.0", "google/protobuf/__init__.py"),
        ("google/__init__.py", "protobuf 1.0", "google/protobuf/__init__.py"),
        ("openai_harmony/__init__.py", "oss-harmony 1.0", "openai_harmony/__init__.py"),
    ],
)
def test_a_copy_on_pythonpath_is_named_with_the_one_that_it_shadows(image, other, owner, hidden):
    copy = put(image.app / other)
    assert image.fault(PYTHONPATH=image.app) == f"{owner}: {hidden} in {image.site} is shadowed by {copy}"


def test_a_zip_file_and_a_relative_entry_count(image):
    with zipfile.ZipFile(image.root.parent / "deps.zip", "w") as archive:
        archive.writestr("six.py", "")
    assert image.fault(PYTHONPATH="deps.zip").endswith("deps.zip/six.py")


def test_the_working_directory_counts_only_where_pythonpath_has_an_empty_entry(image):
    copy = put(image.root.parent / "six.py")
    assert image.check().status == "ok"
    assert image.fault(PYTHONPATH=":/app").endswith(str(copy))


@pytest.mark.parametrize(
    "code",
    [
        "sys.path.insert(0, {!r})",
        "from importlib.machinery import PathFinder as P; sys.meta_path.insert(0, type('Hook', (), "
        "dict(find_spec=lambda name, *_, P=P: P.find_spec(name, [{!r}]))))",
    ],
)
def test_a_pth_file_that_puts_a_copy_first(image, code):
    copy = put(image.app / "six.py")
    put(image.site / "extra.pth", f"{image.app}\n")
    assert image.check().status == "ok"
    put(image.site / "extra.pth", f"import sys; print('noise', end=''); {code.format(str(image.app))}\n")
    assert image.fault().endswith(str(copy))


def test_a_folder_that_a_package_adds_to_the_path_is_checked_too(image):
    image.install("dsl", "dsl/python_packages/cutlass/__init__.py")
    put(image.site / "dsl.pth", "dsl/python_packages\n")
    assert image.check().status == "ok"
    copy = put(image.app / "cutlass.py")
    assert image.fault(PYTHONPATH=image.app).endswith(str(copy))


@pytest.mark.parametrize(
    ("stray", "hidden"),
    [
        ("six.so", "six.py"),
        (f"vllm/logger{EXTENSION}", "vllm/logger.py"),
        (f"vllm/_C{EXTENSION}", "vllm/_C.abi3.so"),
        ("vllm/__init__.abi3.so", "vllm/__init__.py"),
        ("vllm/logger/__init__.py", "vllm/logger.py"),
    ],
)
def test_a_stray_file_that_python_prefers(image, stray, hidden):
    copy = put(image.site / stray)
    assert image.fault().endswith(f": {hidden} in {image.site} is shadowed by {copy}")


def test_files_that_python_does_not_prefer_and_a_packages_own_extension_pass(image):
    for path in ("vllm/logger.py.orig", "vllm/logger.pyc", "vllm/logger/data.json", "vllm/_C.py"):
        put(image.site / path)
    image.install("black", "black/__init__.py", f"black/__init__{EXTENSION}")
    image.install("pytest", "py.py")
    image.install("py", "py/__init__.py")
    assert image.check().status == "ok"


@pytest.mark.parametrize(("path", "named"), [("triton/__init__.py",) * 2, ("triton/cache.json", "triton")])
def test_a_left_out_package_that_can_be_imported(image, path, named):
    put(image.app / path)
    expected = f"left out: triton/ can be imported from {image.app / named}: it has no CPU backend"
    assert image.fault(PYTHONPATH=image.app) == expected
    put(image.site / "late.pth", f"{image.app}\n")
    assert image.fault() == expected


def test_the_generic_triton_over_triton_cpu(image):
    image.install("triton", "triton/__init__.py", "triton/backends/cpu/driver.py", version="3.8.0+cpu")
    assert image.check().status == "ok"
    image.install("triton", "triton/__init__.py", version="3.8.0", into=image.app)
    assert image.fault(PYTHONPATH=image.app).startswith("triton 3.8.0+cpu: triton/__init__.py in")


def test_an_editable_install_is_imported_from_its_checkout_only(image):
    (image.site / "vllm/__init__.py").unlink()
    checkout = put(image.root / "my work/vllm/__init__.py").parents[1]
    put(image.site / "vllm.pth", f"{checkout}\n")
    origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    put(image.site / "vllm-0.35.0+cpu.dist-info/direct_url.json", json.dumps(origin))
    assert image.check().status == "ok"
    copy = put(image.app / "vllm/__init__.py")
    assert image.fault(PYTHONPATH=image.app).endswith(str(copy))


def test_the_waiver_that_the_fix_suggests_makes_it_a_warning(image):
    put(image.app / "vllm/__init__.py")
    assert "GATE_WAIVE" in image.check(PYTHONPATH=image.app).fix
    assert image.check(PYTHONPATH=image.app, GATE_WAIVE="vllm/*").status == "warning"


def test_a_python_that_does_not_start_is_a_fault(image):
    finding = image.check(PYTHONPATH=put(image.app / "sitecustomize.py", "raise SystemExit('no')").parent)
    assert finding.status == "fault"
    assert "does not start" in finding.summary


@pytest.mark.skipif(sysconfig.get_platform() != "linux-x86_64", reason="elsewhere any Triton will do")
def test_in_other_peoples_images_only_the_generic_triton_is_a_fault(image):
    (image.root / "image.json").unlink()
    put(image.app / "six.py")
    assert image.check(PYTHONPATH=image.app).status == "warning"
    put(image.app / "triton/__init__.py")
    assert image.check(PYTHONPATH=image.app).status == "fault"
    put(image.app / "triton/backends/cpu/driver.py")
    assert image.check(PYTHONPATH=image.app).status == "warning"
