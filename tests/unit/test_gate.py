"""Each fault that the gate knows, planted in a small environment."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import packaging
import pytest

import vllm_tools
from support.wheels import make_wheel
from vllm_images.paths import CONTEXT
from vllm_tools.image.verify.gate import cublas, run_checks
from vllm_tools.image.verify.gate.environment import Environment

TRITON_URL = "https://example.com/v1/triton-3.8.0%2Bcpu-cp312-abi3-linux_x86_64.whl"
TRITON = {"triton/__init__.py": "generic"}
STAND_IN = {"triton/__init__.py": "a stand-in for triton-cpu"}
VENDORED = {"vllm/third_party/triton_kernels/matmul_ogs.py": ""}


class Image:
    """Ours, until `foreign` takes away its image.json and lock."""

    def __init__(self, root):
        self.root, self.site = root, root / "lib/site-packages"
        self.site.mkdir(parents=True)
        self.facts = {"format": 1, "device": "cpu", "release": "0.35.0", "sources": "pypi", "arch": "x86_64"}
        self.locked = []

    def install(self, name, version="1.0", files=None, requires=(), locked=True, **options):
        wheel = make_wheel(self.root / "wheels", name, version, files, requires, **options)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self.site)
        if locked:
            self.locked.append(f"{name}=={version} --hash=sha256:{'0' * 64}")

    def foreign(self):
        self.facts = None

    def findings(self, waivers=(), more_sites=()):
        if self.facts:
            (self.root / "image.json").write_text(json.dumps(self.facts))
            (self.root / "lock").mkdir(exist_ok=True)
            (self.root / "lock/runtime.txt").write_text("\n".join(["# a comment", *self.locked]))
        sites = [self.site, *more_sites]
        environment = Environment(sites, self.root / "image.json", self.root / "lock", waivers)
        return {finding.check: finding for finding in run_checks(environment)}

    def faults(self, **options):
        found = {check: f for check, f in self.findings(**options).items() if f.status == "fault"}
        assert all(finding.fix for finding in found.values())
        return {check: "\n".join([finding.summary, *finding.details]) for check, finding in found.items()}

    def only_fault(self, check, **options):
        faults = self.faults(**options)
        assert list(faults) == [check]
        return faults[check]


@pytest.fixture
def image(tmp_path):
    return Image(tmp_path)


def append(path, text):
    path.write_text(path.read_text() + text)


# Files


def test_an_image_like_the_upstream_one_passes(image):
    image.facts |= {"triton_cpu": True, "triton_cpu_required": True}
    requires = [f"triton @ {TRITON_URL}", "Torch==2.0+cpu", 'absent; sys_platform == "win32"']
    image.install("vllm", "0.35.0+cpu", {"vllm/a, b.py": ""}, requires, inner_tag="cp38-abi3-linux_x86_64")
    image.install("torch", "2.0+cpu")
    image.install("triton", "3.8.0+cpu", STAND_IN)
    assert {finding.status for finding in image.findings().values()} == {"ok", "skipped"}


def test_changed_and_missing_files_are_named(image):
    image.install("a", files={"a/changed.py": "one", "a/gone.py": "", "a/large.so": b"\0" * (3 << 20)})
    (image.site / "a/changed.py").write_text("two")
    (image.site / "a/gone.py").unlink()
    (image.site / "a/large.so").write_bytes(b"\0" * ((3 << 20) - 1) + b"\1")
    assert image.only_fault("files").splitlines()[1:] == [
        "a 1.0: a/changed.py differs from its RECORD",
        "a 1.0: a/gone.py is missing",
        "a 1.0: a/large.so differs from its RECORD",
    ]


def test_a_row_with_no_hash_needs_only_its_file_and_bytecode_not_even_that(image):
    image.install("a")
    append(image.site / "a-1.0.dist-info/RECORD", "../../bin/a,,\na/__pycache__/x.cpython-313.pyc,,\n")
    assert image.only_fault("files").splitlines()[1:] == ["a 1.0: ../../bin/a is missing"]
    (image.root / "bin").mkdir()
    (image.root / "bin/a").write_text("anything")
    assert image.faults() == {}


@pytest.mark.parametrize("name", ["RECORD", "METADATA"])
@pytest.mark.parametrize("content", [None, b"", b"\xff\xfe\0"])
def test_damaged_metadata_is_a_fault_and_no_crash(image, name, content):
    image.install("a")
    path = image.site / "a-1.0.dist-info" / name
    path.unlink() if content is None else path.write_bytes(content)
    assert f"a 1.0: a-1.0.dist-info/{name}" in image.only_fault("files")


def test_a_waiver_covers_only_its_paths_and_is_reported(image):
    image.install("a", files={"a/one.py": "", "a/two.py": ""})
    append(image.site / "a/one.py", "patched")
    finding = image.findings(waivers=["a/o*.py"])["files"]
    assert (finding.status, finding.details) == ("warning", ["a 1.0: a/one.py differs from its RECORD"])
    append(image.site / "a/two.py", "patched")
    assert "a/two.py" in image.only_fault("files", waivers=["a/o*.py"])


@pytest.mark.parametrize(("version", "faults"), [("2.0.4", set()), ("3.0.0", {"files"})])
def test_a_stale_record_excuses_only_its_version(image, version, faults):
    extension = "PyNvVideoCodec/PyNvVideoCodec_130.cpython-313-x86_64-linux-gnu.so"
    image.install("pynvvideocodec", version, {extension: ""})
    append(image.site / extension, "more")
    assert set(image.faults()) == faults


def test_a_record_that_is_known_to_be_stale_excuses_only_its_file(image):
    listing = "decord-0.6.0.dist-info/top_level.txt"
    image.install("decord", "0.6.0", {listing: "", "decord.py": ""})
    append(image.site / listing, "decord")
    assert image.faults() == {}
    append(image.site / "decord.py", "patched")
    assert "decord.py" in image.only_fault("files")


def test_one_ruined_package_does_not_hide_the_next(image):
    image.install("a", files={f"a/{number}.py": "" for number in range(1200)})
    image.install("z", files={"z.py": ""})
    shutil.rmtree(image.site / "a")
    (image.site / "z.py").unlink()
    lines = image.only_fault("files").splitlines()
    assert lines[0].startswith("1,201 files")
    assert lines[6:] == ["a 1.0: ... and 1,195 more", "z 1.0: z.py is missing"]


def test_one_package_over_another(image):
    image.install("oss-harmony", files={"harmony/__init__.py": "one", "harmony/py.typed": ""})
    image.install("openai-harmony", files={"harmony/__init__.py": "two", "harmony/py.typed": ""})
    lines = image.only_fault("overlaps").splitlines()
    assert lines[1:] == ["openai-harmony 1.0 and oss-harmony 1.0: harmony/__init__.py"]
    assert image.faults(waivers=["harmony/*"]) == {}


def test_an_allowed_overlap_holds_for_its_owners_and_their_contents_only(image):
    image.install("flashinfer-python", files={"build_backend.py": "one"})
    image.install("torch_c_dlpack_ext", files={"build_backend.py": "two"})
    assert image.faults() == {}
    (image.site / "build_backend.py").write_text("three")
    assert "build_backend.py" in image.only_fault("files")
    image.install("other", files={"build_backend.py": "three"})
    assert "other 1.0" in image.only_fault("overlaps")


# The lock


def test_every_difference_from_the_lock(image):
    image.install("stray", locked=False)
    image.install("torch", "2.0", locked=False)
    image.install("Same_Name", "1.0", locked=False)
    image.install("twice")
    image.locked += ["absent==1.0", "torch==2.0+cpu", "same.name==1.0.0", "twice==2.0"]
    assert image.only_fault("lock").splitlines()[1:] == [
        "absent 1.0 (runtime.txt) is locked and not installed",
        "stray 1.0 is installed and not locked",
        "torch 2.0 is installed, and the lock has 2.0+cpu (runtime.txt)",
        "twice is locked twice: 1.0 (runtime.txt) and 2.0 (runtime.txt)",
    ]


def test_two_dist_infos_of_one_name(image):
    image.install("a", "1.0")
    image.install("a", "2.0", locked=False)
    assert "a-1.0.dist-info and a-2.0.dist-info" in image.only_fault("duplicates")


def test_an_unreadable_lock_or_image_json_is_a_fault(image):
    image.locked.append("a>=1")
    assert "runtime.txt, line 2" in image.only_fault("image-record")
    image.locked.clear()
    del image.facts["device"]
    assert "no 'device' entry" in image.only_fault("image-record")
    image.facts["format"] = 2
    assert "format 2" in image.only_fault("image-record")


# Dependencies


def test_unmet_dependencies_through_extras(image):
    image.facts["extras"] = ["audio"]
    image.install("vllm", "0.35.0+cpu", requires=["web[Standard]", "old>=2", 'av; extra == "audio"'])
    image.install(
        "web", requires=['server; extra == "standard"', 'unasked; extra == "all"', "legacy (>=3.*)"]
    )
    image.install("old", requires=["vllm"])
    assert image.only_fault("dependencies").splitlines()[1:] == [
        "vllm 0.35.0+cpu needs old>=2, and 1.0 is installed",
        "vllm[audio] 0.35.0+cpu needs av, and it is not installed",
        "web 1.0 needs legacy, and it is not installed",
        "web[standard] 1.0 needs server, and it is not installed",
    ]


def test_left_out_on_purpose(image):
    image.install("gpt-oss", requires=["openai_harmony"])
    assert "openai-harmony" in image.only_fault("dependencies")
    image.facts["left_out"] = {"openai-harmony": "overwrites oss-harmony"}
    assert image.faults() == {}


def test_only_cublas_and_nccl_of_a_cuda_image_may_be_newer_than_their_pins(image):
    image.install("torch", "2.0", requires=["cuda-toolkit[cublas]", "nvidia-nccl-cu13==2.30.7"])
    image.install("cuda-toolkit", requires=['nvidia-cublas==13.1.1.3.*; extra == "cublas"'])
    image.install("nvidia-cublas", "13.8.2.12")
    image.install("nvidia-nccl-cu13", "2.31.2")
    assert "2 unmet requirements" in image.only_fault("dependencies")
    image.facts["device"] = "cuda"
    finding = image.findings()["dependencies"]
    assert finding.status == "ok"
    assert "nvidia-cublas 13.8.2.12, nvidia-nccl-cu13 2.31.2" in finding.summary
    image.install("experts", requires=["nvidia-nccl-cu13>=2.32"])
    assert image.faults()["dependencies"].splitlines()[1:] == [
        "experts 1.0 needs nvidia-nccl-cu13>=2.32, and 2.31.2 is installed"
    ]


@pytest.mark.parametrize(
    ("vllm", "name", "version", "expected"),
    [
        ("0.35.0", "nvidia-cublas", "13.1.1.3", ["warning"]),
        ("0.35.0", "nvidia-cublas-cu12", "12.8.4.1", ["warning"]),
        ("0.35.0", "nvidia-cublas", "13.8.2.12", ["ok"]),
        ("0.35.0+cpu", "nvidia-cublas", "13.1.1.3", []),
    ],
)
def test_a_faulty_cublas_is_named_where_vllm_uses_it(image, vllm, name, version, expected):
    image.install("vllm", vllm)
    image.install(name, version)
    findings = cublas.check(Environment([image.site], image.root / "image.json", image.root / "lock"))
    assert [finding.status for finding in findings] == expected
    assert (">=12.8.3,<13.6.3" in str(findings)) == (expected == ["warning"])


def test_a_url_requirement_is_met_by_its_version_or_by_the_wheelhouse(image):
    image.facts["left_out"] = {"triton": "excuses its absence, not a wrong version"}
    image.install("vllm", "0.35.0+cpu", requires=[f"triton @ {TRITON_URL}"])
    image.install("triton", "3.8.1+cpu", STAND_IN)
    assert "needs triton==3.8.0+cpu, and 3.8.1+cpu is installed" in image.only_fault("dependencies")
    image.facts["wheelhouse"] = ["triton"]
    assert image.faults() == {}


# torch and Triton


def install_family(image, *builds):
    for name, (outer, inner) in zip(["torch", "torchvision"], builds, strict=True):
        image.install(name, f"2.0{outer}", {f"{name}/version.py": f"__version__ = '2.0{inner}'\n"})


@pytest.mark.parametrize(
    ("torch", "torchvision", "mixed"),
    [
        (("+cpu", "+cpu"), ("+cpu", "+cpu"), False),
        (("", "+cu130"), ("", ""), False),
        (("", "+cu130"), ("+cu130", "+cu130"), False),
        (("", "+cu130"), ("", "+cu132"), False),
        (("+cu130", "+cu130"), ("+cu132", "+cu132"), True),
        (("+cpu", "+cpu"), ("", ""), True),
        (("+cpu", "+cpu"), ("", "+cu130"), True),
        (("+cu129", "+cu129"), ("+cu130", "+cu130"), True),
        (("", "+cu130"), ("", "+cu128"), True),
        (("+cpu", "+cu130"), ("+cpu", "+cpu"), True),
    ],
)
def test_the_torch_family_is_one_build(image, torch, torchvision, mixed):
    install_family(image, torch, torchvision)
    assert list(image.faults()) == (["torch-family"] if mixed else [])


def test_a_cpu_torch_in_a_cuda_image(image):
    image.facts["device"] = "cuda"
    image.install("vllm", files=VENDORED)
    install_family(image, ("+cpu", "+cpu"), ("+cpu", "+cpu"))
    assert "CUDA" in image.only_fault("torch-family")


@pytest.mark.parametrize("name", ["triton", "pytorch-triton"])
def test_a_generic_triton_is_a_fault_on_x86_only(image, name):
    image.install(name, "3.8.0", TRITON)
    assert f"{name} 3.8.0" in image.only_fault("triton")
    image.facts["arch"] = "aarch64"
    assert image.faults() == {}


def test_triton_cpu_asked_for_and_absent_then_replaced(image):
    image.facts["triton_cpu"] = True
    assert "no triton is installed" in image.only_fault("triton")
    image.locked.append("triton==3.8.1+cpu")
    image.install("triton", "3.8.0", TRITON, locked=False)
    faults = image.faults()
    assert list(faults) == ["lock", "triton"]
    assert "triton-cpu was asked for" in faults["triton"]


def test_a_release_that_needs_triton_cpu(image):
    image.facts["triton_cpu_required"] = True
    assert "does not start" in image.only_fault("triton")
    image.install("triton", "3.8.0+git1234", {"triton/backends/cpu/compiler.py": ""})
    assert image.faults() == {}


def test_triton_kernels_must_be_vendored_and_not_shadowed(image):
    image.facts |= {"device": "cuda", "triton_kernels": "vendored"}
    assert "missing from vllm/third_party" in image.only_fault("triton-kernels")
    image.install("vllm", files=VENDORED)
    assert image.faults() == {}
    (image.site / "triton_kernels").mkdir()
    assert "owned by no package" in image.only_fault("triton-kernels")
    image.install("triton-kernels", "0.1", {"triton_kernels/__init__.py": ""})
    assert "triton-kernels 0.1" in image.only_fault("triton-kernels")


def test_triton_kernels_from_the_wheelhouse_must_be_there(image):
    image.facts |= {"device": "cuda", "triton_kernels": "wheelhouse"}
    image.install("vllm", files=VENDORED)
    assert "not installed" in image.only_fault("triton-kernels")
    image.install("triton-kernels", files={"triton_kernels/matmul_ogs.py": ""})
    assert image.faults() == {}


# Other people's images


def test_a_foreign_cpu_image(image, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    image.foreign()
    image.install("vllm", "0.35.0+cpu", requires=["absent"])
    image.install("triton", "3.8.0", TRITON)
    from_apt = image.root / "usr/dist-packages"
    (from_apt / "triton-2.0.egg-info").mkdir(parents=True)
    statuses = {check: finding.status for check, finding in image.findings(more_sites=[from_apt]).items()}
    assert statuses == {
        "files": "ok",
        "overlaps": "ok",
        "duplicates": "ok",
        "lock": "skipped",
        "imports": "ok",
        "plan": "skipped",
        "dependencies": "warning",
        "torch-family": "skipped",
        "triton": "fault",
        "triton-kernels": "skipped",
    }


@pytest.mark.parametrize(("module", "status"), [("matmul_ogs.py", "ok"), ("unrelated.py", "fault")])
def test_a_foreign_cuda_image_may_bring_the_real_triton_kernels(image, module, status):
    image.foreign()
    image.install("vllm", "0.35.0", VENDORED)
    image.install("triton-kernels", files={f"triton_kernels/{module}": ""})
    assert image.findings()["triton-kernels"].status == status


def test_the_command_runs_from_a_zip_and_reads_gate_waive(image):
    code = image.root / "tools.zip"
    with zipfile.ZipFile(code, "w") as archive:
        for package in (vllm_tools, packaging):
            folder = Path(package.__file__).parent
            for path in folder.rglob("*.py"):
                archive.write(path, path.relative_to(folder.parent))
    image.install("a", files={"a.py": ""})
    append(image.site / "a.py", "patched")

    def gate(waive):
        variables = {"PYTHONPATH": f"{code}{os.pathsep}{image.site}", "GATE_WAIVE": waive}
        command = [sys.executable, "-S", CONTEXT / "tools/bin/vllm-gate"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    failed = gate("")
    assert failed.returncode == 1
    assert "a 1.0: a.py differs from its RECORD" in failed.stdout
    assert failed.stdout.endswith("gate failed with 1 fault: files\n")
    assert gate("b/*, a.py").returncode == 0


# Extras


def test_an_extra_excuses_only_the_ranges_that_it_declares(image):
    image.install("numpy", "2.4")
    image.install("lmcache", requires=["numpy<2.3"])
    assert "lmcache 1.0 needs numpy<2.3" in image.only_fault("dependencies")
    image.facts["extras"] = ["lmcache"]
    finding = image.findings()["dependencies"]
    assert (finding.status, finding.details) == (
        "warning",
        ["lmcache 1.0 needs numpy<2.3, and 2.4 is installed"],
    )
    image.install("other", requires=["numpy<2.3"])
    assert image.only_fault("dependencies").splitlines()[1:] == [
        "other 1.0 needs numpy<2.3, and 2.4 is installed"
    ]


def test_an_extra_does_not_excuse_a_missing_package(image):
    image.facts["extras"] = ["lmcache"]
    image.install("lmcache", requires=["numpy<2.3"])
    assert "it is not installed" in image.only_fault("dependencies")
