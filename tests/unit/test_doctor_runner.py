"""The runner with real child processes: whatever a probe does, it ends as findings."""

import os
import textwrap
import time
from pathlib import Path

import pytest

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes import PROBES, Probe
from vllm_tools.image.verify.doctor.runner import run_probes
from vllm_tools.spec.findings import Finding

HEAD = "import os, signal, subprocess, sys, time\nfrom vllm_tools.spec.findings import Finding\ndef probe(context):\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs probes given as name=body."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (scratch := tmp_path / "scratch").mkdir()

    def run(timeout=30, **bodies):
        for name, body in bodies.items():
            (tmp_path / f"probe_{name}.py").write_text(
                HEAD + textwrap.indent(f"{body}\nyield from ()", "    ")
            )
        probes = [Probe(name, f"probe_{name}", f"mend {name}") for name in bodies]
        return run_probes(probes, Context("0.35.0", "cpu", False, str(scratch)), timeout)

    return run


def test_every_kind_of_failure_is_reported_in_one_run(run):
    noisy, raises, crashes, illegal, silent = run(
        noisy="os.write(1, b'\\xff{'); yield Finding('noisy', 'ok', 'fine')",
        raises="raise OSError('no such thing\\nsecond line')",
        crashes="os.kill(os.getpid(), signal.SIGSEGV)",
        illegal="os.kill(os.getpid(), signal.SIGILL)",
        silent="sys.exit(0)",
    )
    assert noisy == Finding("noisy", "ok", "fine")
    assert {finding.status for finding in (raises, crashes, illegal, silent)} == {"fault"}
    assert (raises.summary, raises.fix) == ("OSError: no such thing", "mend raises")
    assert raises.details[0] == "second line"
    assert "probe_raises.py" in raises.details[1]
    assert "Segmentation fault" in crashes.summary
    assert "probe_crashes.py" in "".join(crashes.details)
    assert "another CPU" in illegal.fix
    assert "no result" in silent.summary


def test_findings_before_a_crash_are_kept(run):
    findings = run(half="yield Finding('first', 'ok', 'fine'); os.abort()")
    assert [(finding.check, finding.status) for finding in findings] == [("first", "ok"), ("half", "fault")]


def test_probes_run_side_by_side(run):
    def meet(mine, theirs):
        return (
            f"open('{mine}', 'w').close()\nwhile not os.path.exists('{theirs}'): time.sleep(0.01)\n"
            "yield Finding('met', 'ok', '')"
        )

    assert [finding.status for finding in run(a=meet("a", "b"), b=meet("b", "a"))] == ["ok", "ok"]


def test_a_hanging_probe_is_ended_with_its_children(run):
    (finding,) = run(timeout=2, hangs="print(subprocess.Popen(['sleep', '600']).pid); time.sleep(600)")
    assert (finding.status, finding.summary) == ("unknown", "could not check: it did not finish within 2 s")
    deadline = time.monotonic() + 10
    while alive(int(finding.details[0])):
        assert time.monotonic() < deadline, "the probe's child is still running"
        time.sleep(0.05)


def alive(pid):
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_a_probe_does_not_use_the_users_caches(run, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", "/cache/triton")
    (finding,) = run(cache="yield Finding('cache', 'ok', os.environ['TRITON_CACHE_DIR'])")
    assert finding.summary == str(tmp_path / "scratch")


def test_a_relative_pythonpath_means_the_same_to_a_probe(run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    assert run(here="yield Finding('here', 'ok', '')") == [Finding("here", "ok", "")]


def test_pythonpath_cannot_replace_what_the_gate_itself_imports(tmp_path, monkeypatch):
    for name in ("json", "packaging"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('replaced')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # Only its start is under test, and hashing this whole environment would be slow.
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/light.py").write_text(
        HEAD
        + "    import vllm_tools.image.verify.gate\n    yield Finding('gate', 'ok', os.environ['PYTHONPATH'])"
    )
    monkeypatch.syspath_prepend(tmp_path / "tools")
    probe = next(probe for probe in PROBES if probe.check == "gate")._replace(module="light")
    findings = run_probes([probe], Context("0.35.0", "cpu", False, str(tmp_path)), 30)
    assert findings == [Finding("gate", "ok", str(tmp_path))]
