"""The report, and the code that the host sends, run here by a local Python in place of a container's."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_tools
from vllm_images import doctor, image_python
from vllm_tools.image.verify.doctor import cli
from vllm_tools.image.verify.doctor.report import Report
from vllm_tools.spec.findings import Finding

WARNING = Finding("triton-backend", "warning", "no triton-cpu", fix="add it")
FAULT = Finding("libraries", "fault", "cannot be loaded", ["libnuma.so.1 is missing"], "install it")


def report(*findings):
    return Report("0.33.0+cpu", "cpu", 12.3, list(findings))


def test_only_a_fault_makes_an_image_unhealthy():
    assert report(WARNING, Finding("mxfp4", "skipped", "no GPU")).exit_code == 0
    assert report(WARNING, FAULT).exit_code == 1
    assert json.loads(report(FAULT).to_json())["healthy"] is False


def test_a_check_that_ran_out_of_time_is_neither_healthy_nor_a_fault():
    late = Finding("vllm-op", "unknown", "could not check")
    assert (report(WARNING, late).exit_code, report(late, FAULT).exit_code) == (2, 1)
    assert json.loads(report(late).to_json())["healthy"] is False
    assert report(late).to_table().splitlines()[-1] == (
        "vLLM 0.33.0+cpu (cpu) could not be checked in time: 0 faults, 0 warnings, 0 ok, 0 skipped, 1 unknown, in 12 s"
    )


def test_the_table_shows_details_fixes_and_totals():
    assert report(FAULT, WARNING).to_table().splitlines() == [
        "STATUS   CHECK           RESULT",
        "fault    libraries       cannot be loaded",
        "                           libnuma.so.1 is missing",
        "                         fix: install it",
        "warning  triton-backend  no triton-cpu",
        "                         fix: add it",
        "",
        "vLLM 0.33.0+cpu (cpu) is not healthy: 1 fault, 1 warning, 0 ok, 0 skipped, in 12 s",
    ]


@pytest.mark.parametrize("noise", ["", "Welcome\n", "{\n}\n"])
def test_the_host_finds_the_report_after_an_images_own_output(noise):
    assert doctor._report(f"{noise}{report(FAULT).to_json()}\n") == report(FAULT)
    assert doctor._report(noise) is None


def test_the_sent_code_runs_by_itself_and_says_when_there_is_no_vllm(tmp_path):
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", doctor.BOOTSTRAP, "--json"],
        input=doctor.packed_tools(),
        env={"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert image_python.reason(done).startswith("vLLM is not installed for ")
    assert not list(tmp_path.iterdir())


def test_the_images_pythonpath_does_not_replace_the_sent_code_or_the_standard_library(tmp_path):
    for name in ("zipfile", "argparse", "vllm_tools"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('replaced')")
    done = subprocess.run(
        [sys.executable, "-S", "-c", doctor.BOOTSTRAP, "--help"],
        input=doctor.packed_tools(),
        env={"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_the_sent_code_is_python_3_10():
    package = Path(vllm_tools.__file__).parent
    sources = list(package.glob("image/verify/**/*.py"))
    assert sources
    for path in sources:
        ast.parse(path.read_bytes(), path, feature_version=(3, 10))


@pytest.mark.parametrize("timeout", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_timeout_is_refused(timeout, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([f"--timeout={timeout}"])
    assert "invalid seconds value" in capsys.readouterr().err
