"""The launcher stops when the server would import another copy of a protected package."""

import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from support.launcher import assert_outcome, machine, start
from vllm_tools.image.start import check_packages
from vllm_tools.spec import changes

INSTALLED = ["torch/__init__.py", "torch/hub.py", "nvidia/cudnn/lib.so", "pydantic/__init__.py"]
EXTENSION = EXTENSION_SUFFIXES[0]


@pytest.fixture
def findings(tmp_path, monkeypatch):
    """`deps` is on PYTHONPATH, `cwd` is the working directory, and .pth files add `early` and `late`."""

    def findings(*files, **environ):
        system = machine(tmp_path, dict.fromkeys([*(f"site/{name}" for name in INSTALLED), *files], ""))
        left_out = {"triton": "it is generic", "openai-harmony": "oss-harmony has its module"}
        attempt = start(system, environ={"PYTHONPATH": f"{tmp_path}/deps"} | environ, left_out=left_out)
        first = (f"{tmp_path}/cwd", f"{tmp_path}/deps")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path_importer_cache", {})
            patch.setattr(sys, "path", [f"{tmp_path}/{name}" for name in ("early", "site", "late")])
            return list(
                check_packages.shadowed_packages(attempt._replace(site=sys.path[1], import_path=first))
            )

    return findings


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("deps/torch/__init__.py", "error: deps out of PYTHONPATH"),
        ("deps/torch.py", "error: deps out of PYTHONPATH"),
        ("cwd/torch/__init__.py", "error: another working directory"),
        ("early/torch/__init__.py", "error: the .pth file"),
        (f"site/torch/__init__{EXTENSION}", "error: remove that copy."),
        (f"site/torch/hub{EXTENSION}", "error: import torch.hub from"),
        ("deps/triton/__init__.py", "error: built without it: it is generic"),
        ("late/triton/__init__.py", "error: the .pth file"),
        ("site/triton.py", "error: built without it"),
        ("deps/nvidia/cudnn/lib.so", "error: import nvidia.cudnn from"),
        ("deps/nvidia/__init__.py", "error: import nvidia from"),
        ("deps/nvidia/dali/__init__.py", None),
        ("late/torch/__init__.py", None),
        ("cwd/torch/notes.txt", None),
        ("cwd/triton/notes.txt", None),
        ("deps/pydantic/__init__.py", None),
        ("deps/nvidia_helpers.py", None),
    ],
)
def test_another_copy(findings, file, expected):
    assert_outcome(findings(file), expected)


@pytest.mark.parametrize("file", ["deps/torch/__init__.py", "deps/triton.py", "deps/nvidia/cudnn/lib.so"])
def test_the_waiver_that_the_error_names_lets_the_server_start(findings, file):
    (finding,) = findings(file)
    path = finding.fix.removesuffix(" to GATE_WAIVE.").split()[-1]
    assert_outcome(findings(file, GATE_WAIVE=f"other/*, {path}"), "warning: Python will import")
    assert_outcome(findings(file, GATE_WAIVE="other/*"), "error: Python will import")


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("early/torch/__init__.py", "error: without that virtual environment"),
        ("early/triton/__init__.py", "error: built without it"),
        ("early/openai_harmony/__init__.py", None),
        ("deps/openai_harmony/__init__.py", "error: deps out of PYTHONPATH"),
    ],
)
def test_a_copy_in_an_environment_on_top(findings, tmp_path, file, expected):
    assert_outcome(
        findings("site/openai_harmony/__init__.py", file, VIRTUAL_ENV=f"{tmp_path}/early"), expected
    )


def test_both_copies_are_named(findings, tmp_path):
    (finding,) = findings("deps/torch/__init__.py")
    assert f"{tmp_path}/deps/torch/__init__.py" in finding.summary
    assert f"{tmp_path}/site/torch/__init__.py" in finding.summary


def test_an_editable_install_is_the_images_own_copy(findings):
    editable = ["site/vllm-1.0.dist-info/RECORD", "site/vllm/_version.py", "late/vllm/__init__.py"]
    assert_outcome(findings(*editable), None)
    assert_outcome(findings(*editable, "deps/vllm/__init__.py"), "warning: late/vllm/__init__.py")


def test_recorded_overrides_are_logged(tmp_path):
    attempt = start(machine(tmp_path))
    assert_outcome(check_packages.recorded_changes(attempt, tmp_path), None)
    changes.write_changes({"transformers": changes.Change("5.1", "6.0", ("vllm needs <6",))}, tmp_path)
    assert_outcome(check_packages.recorded_changes(attempt, tmp_path), "warning: transformers 6.0")
    (tmp_path / changes.FILE).write_text("{")
    assert_outcome(check_packages.recorded_changes(attempt, tmp_path), "warning: cannot read")
