"""The gate against the plan and the labels."""

import json
import shutil
import zipfile

import pytest

from support.wheels import make_wheel
from vllm_tools.image.verify.gate import plan, triton
from vllm_tools.image.verify.gate.environment import Environment
from vllm_tools.spec import debian

FACTS = {"format": 1, "device": "cpu", "release": "1.0", "sources": "pypi", "arch": "x86_64"}
LABELS = plan.Labels("cpu", "vllm-openai", "1.0")


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.setattr(debian, "installed", lambda: {"g++": debian.Installed("4:14.2", "gcc-defaults")})

    def make(installed, built_by="0.2.0", files=None, **planned):
        site = tmp_path / "site-packages"
        for name, version in installed.items():
            with zipfile.ZipFile(make_wheel(tmp_path, name, version, files)) as wheel:
                wheel.extractall(site)
        (tmp_path / "image.json").write_text(json.dumps(FACTS | {"vllm_images": built_by}))
        contents = {"format": 1, "target": "vllm-openai", "packages": {"vllm": "1.0+cpu"}}
        contents |= {"requirements": [], "debian": ["g++"], "debian_added": {}, "paths": []}
        (tmp_path / "plan.json").write_text(json.dumps(contents | planned))
        return Environment([site], tmp_path / "image.json", tmp_path / "lock")

    return make


def faults(findings):
    return {finding.check: finding.details for finding in findings if finding.status == "fault"}


def test_an_image_that_holds_its_plan_passes(image):
    additions = ["Timm>=1  # why", "--pre", "other; sys_platform == 'win32'"]
    environment = image({"vllm": "1.0+cpu", "timm": "1.1"}, requirements=additions)
    assert plan.check(environment).status == "ok"
    assert faults(plan.check_build(environment, LABELS)) == {}


def test_what_is_missing_or_has_another_version_is_named(image):
    packages = {"vllm": "1.0+cpu", "ray": "2.0", "utils": ""}
    environment = image({"vllm": "1.0", "timm": "0.9"}, packages=packages, requirements=["timm>=1"])
    assert plan.check(environment).details == [
        "vllm==1.0+cpu is planned, and 1.0 is installed",
        "ray==2.0 is planned and not installed",
        "utils is planned and not installed",
        "timm>=1 is planned, and 0.9 is installed",
    ]


@pytest.mark.parametrize(("built_by", "status"), [("0.2.0", "fault"), ("", "skipped")])
def test_only_an_image_from_before_the_plan_may_lack_one(image, tmp_path, built_by, status):
    environment = image({"vllm": "1.0+cpu"}, built_by)
    (tmp_path / "plan.json").unlink()
    assert plan.check(environment).status == status


@pytest.mark.parametrize(
    ("version", "labels", "said"),
    [
        ("1.1+cpu", LABELS, "the label says vllm 1.0, and the image has 1.1"),
        ("1.0", LABELS, "the label says device cpu, and the image has cuda"),
        (
            "1.0+cpu",
            LABELS._replace(target="vllm-dev"),
            "the label says target vllm-dev, and the image has vllm-openai",
        ),
    ],
)
def test_a_label_that_is_not_true_is_a_fault(image, version, labels, said):
    assert faults(plan.check_build(image({"vllm": version}), labels)) == {"labels": [said]}


@pytest.mark.parametrize(("said", "warns"), [("13.0.3", False), ("13.0.2", True), ("13.2.0", True)])
def test_cuda_version_is_checked_against_the_toolkit(image, monkeypatch, said, warns):
    monkeypatch.setenv("CUDA_VERSION", said)
    findings = plan.check_build(image({"vllm": "1.0+cpu", "cuda-toolkit": "13.0.3.0"}), LABELS)
    assert [finding.check for finding in findings if finding.status == "warning"] == ["cuda"] * warns


def test_a_missing_debian_package_or_path_is_a_fault(image):
    environment = image({"vllm": "1.0+cpu"}, debian=["g++", "git"], paths=["/no/such/nvcc"])
    assert faults(plan.check_build(environment, LABELS)) == {"system": ["Debian's git", "/no/such/nvcc"]}


@pytest.mark.parametrize(
    ("built_by", "file", "status"),
    [
        ("0.2.0", "triton/__init__.py", "fault"),
        ("0.2.0", "triton/backends/cpu/driver.py", "ok"),
        ("", "triton/__init__.py", "ok"),
    ],
)
def test_a_triton_called_cpu_must_have_the_backend(image, built_by, file, status):
    assert triton.check(image({"triton": "3.8.0+cpu"}, built_by, {file: ""})).status == status


@pytest.mark.skipif(not shutil.which("dpkg"), reason="dpkg compares the versions")
@pytest.mark.parametrize(("least", "found"), [("15", {}), ("4:15", {"system": ["Debian's g++ 4:15"]})])
def test_a_debian_package_below_its_minimum_is_a_fault(image, least, found):
    assert faults(plan.check_build(image({"vllm": "1.0+cpu"}, debian_added={"g++": least}), LABELS)) == found
