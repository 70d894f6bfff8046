"""The doctor on the real image, on images with planted faults, and on images that are not ours."""

import json

import pytest

from support.command import vllm_images
from support.launcher import SITE
from vllm_images.doctor import doctor
from vllm_tools.spec.errors import ToolError

LOCKED_DOWN = {
    "user": "12345:12345",
    "read_only": True,
    "tmpfs": {"/tmp": "exec,mode=1777"},
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges"],
}
MUST_PASS = {
    "cpu": {"files", "imports", "libraries", "vllm-op", "c-extension"},
    "cuda": {
        "files",
        "imports",
        "libraries",
        "cublas",
        "c-extension",
        "triton-backend",
        "nvcc",
        "triton-kernels-import",
    },
}

COMMON_FAULTS = f"""
USER 0
RUN rm /usr/include/python3.13/Python.h && echo '# edited' >> {SITE}/vllm/version.py
COPY METADATA {SITE}/unlocked-1.0.dist-info/
RUN mkdir /app && touch /app/mine.py /app/watchfiles.py
ENV PYTHONPATH=/app
"""
UNLOCKED = {
    "METADATA": "Metadata-Version: 2.1\nName: unlocked\nVersion: 1.0\nRequires-Dist: absent-package\n"
}
# Without this file, Debian's Python does not find vLLM.
PLAIN_SYSTEM_PYTHON = "USER 0\nRUN rm /usr/local/lib/python3.13/dist-packages/vllm-images.pth"
COMMON_NAMED = {
    "files": "vllm/version.py",
    "lock": "unlocked",
    "imports": f"watchfiles/__init__.py in {SITE} is shadowed by /app/watchfiles.py",
    "dependencies": "absent-package",
    "c-extension": "Python.h",
}


def by_check(text):
    return {finding["check"]: finding for finding in json.loads(text)["findings"]}


def with_status(findings, status):
    return {check for check, finding in findings.items() if finding["status"] == status}


def assert_healthy(findings, device):
    assert [findings[check] for check in with_status(findings, "fault")] == []
    assert with_status(findings, "ok") >= MUST_PASS[device]


def assert_named(findings, expected):
    for check, words in expected.items():
        finding = findings[check]
        assert finding["status"] == "fault", finding
        assert words in " ".join([finding["summary"], *finding["details"]]), finding
        assert finding["fix"], finding


def run_inside(containers, image, *arguments, **options):
    return containers.run(image, list(arguments), entrypoint=["vllm-doctor"], **options)


def test_the_image_is_healthy_for_any_user_on_a_read_only_root(containers, image, device):
    result = run_inside(containers, image, "--json", **LOCKED_DOWN)
    findings = by_check(result.stdout)
    assert_healthy(findings, device)
    assert (result.code, result.stderr) == (0, "")
    assert findings["lock"]["status"] == "ok"
    assert with_status(findings, "warning") <= ({"triton-backend"} if device == "cpu" else set())
    assert findings["mxfp4"]["status"] == "skipped"


def test_checks_that_run_out_of_time_are_no_faults(engine, image, capsys):
    code = doctor(engine, image, as_json=True, gpu=False, timeout=0.01)
    findings = by_check(capsys.readouterr().out)
    assert (code, with_status(findings, "fault")) == (2, set())
    assert "--timeout" in findings["gate"]["fix"]


@pytest.mark.slow
def test_the_gate_command_sees_pythonpath_and_is_not_replaced_by_it(containers, image):
    files = dict.fromkeys(["packaging/__init__.py", "triton/__init__.py"], "raise SystemExit('imported')")
    shadowed = containers.derive(image, "COPY --chmod=755 . /app/\nENV PYTHONPATH=/app", files)
    result = containers.run(shadowed, [], entrypoint=["vllm-gate"], timeout=300)
    assert result.stdout.endswith("gate failed with 1 fault: imports\n"), result.output
    assert all(f"/app/{name}" in result.stdout for name in files)


@pytest.mark.slow
def test_every_target_is_healthy(containers, any_image, device):
    assert_healthy(by_check(run_inside(containers, any_image, "--json").stdout), device)


@pytest.mark.slow
def test_with_nowhere_to_execute_from_loading_is_skipped(containers, image):
    result = run_inside(containers, image, "--json", read_only=True)
    finding = by_check(result.stdout)["c-extension"]
    assert (result.code, finding["status"]) == (0, "skipped"), result.output
    assert "--tmpfs /tmp:exec" in finding["summary"]


@pytest.mark.cpu
def test_tritons_cpu_backend_runs_a_kernel(containers, client, image):
    """triton-cpu compiles the kernel. Its stand-in in `make stand-in-tests` only interprets it."""
    if client.images.get(image).labels["vllm-images.triton-cpu"] == "no":
        pytest.skip("this image has no Triton")
    finding = by_check(run_inside(containers, image, "--json", **LOCKED_DOWN).stdout)["triton-backend"]
    assert finding["status"] == "ok", finding
    assert "ran a kernel on cpu" in finding["summary"]


@pytest.mark.cpu
def test_every_fault_planted_in_a_cpu_image_is_named(containers, engine, image, capsys):
    lines = f"""{COMMON_FAULTS}
RUN rm /usr/lib/*/libnuma.so.1*
COPY crash.py {SITE}/triton/backends/__init__.py
"""
    broken = containers.derive(image, lines, UNLOCKED | {"crash.py": "import ctypes; ctypes.string_at(0)"})
    assert doctor(engine, broken, as_json=True, gpu=False) == 1
    named = {"libraries": "libnuma.so.1 is missing", "triton-backend": "Segmentation fault"}
    findings = by_check(capsys.readouterr().out)
    assert_named(findings, COMMON_NAMED | named)
    assert findings["vllm-op"]["status"] == "fault"


@pytest.mark.cpu
@pytest.mark.slow
def test_an_extension_that_is_missing_for_this_cpu_is_named(containers, image):
    broken = containers.derive(image, f"USER 0\nRUN rm {SITE}/vllm/_C*.so")
    findings = by_check(run_inside(containers, broken, "--json").stdout)
    assert_named(findings, {"vllm-op": "extensions present: none"})


@pytest.mark.cuda
def test_every_fault_planted_in_a_cuda_image_is_named(containers, image):
    lines = f"""{COMMON_FAULTS}
RUN cd {SITE} && rm nvidia/cu13/nvvm/bin/cicc triton/backends/nvidia/bin/ptxas* nvidia/cu13/lib/libnvrtc.so.13
RUN mkdir {SITE}/triton_kernels && touch {SITE}/triton_kernels/__init__.py
"""
    result = run_inside(containers, containers.derive(image, lines, UNLOCKED), "--json", "--gpu")
    assert result.code == 1
    named = {
        "libraries": "libnvrtc.so.13 is missing",
        "gpu": "libcuda.so.1 is not in this container",
        "nvcc": "cicc",
        "triton-backend": "ptxas",
        "triton-kernels": "shadows",
        "triton-kernels-import": "matmul_ogs",
    }
    findings = by_check(result.stdout)
    assert_named(findings, COMMON_NAMED | named | {"files": "cicc"})
    assert with_status(findings, "skipped") >= {"vllm-op", "mxfp4", "gpu-code", "flashinfer-sampler"}


def test_someone_elses_image_is_examined_and_left_no_trace(containers, engine, client, image, device, capsys):
    # None of our files, an entrypoint that fails, and a `python3` that is not vLLM's.
    lines = f"""
{PLAIN_SYSTEM_PYTHON}
RUN rm -r /opt/vllm-images /etc/python3.13/sitecustomize.py /opt/venv/bin/python3
RUN ln -sf /usr/bin/python3 /opt/venv/bin/python
ENTRYPOINT ["false"]
"""
    foreign = containers.derive(image, lines)
    code = doctor(engine, foreign, as_json=False, gpu=False)
    table = capsys.readouterr().out
    assert code == 0, table
    rows = {tuple(line.split()[:2]) for line in table.splitlines()}
    assert rows >= {("skipped", "lock"), *(("ok", check) for check in MUST_PASS[device])}
    assert client.containers.list(all=True, filters={"ancestor": foreign}) == []


@pytest.mark.parametrize(
    ("path", "reason"), [("/usr/bin", "python3: vLLM is not installed"), ("/none", "python3: not on the")]
)
def test_an_image_without_vllm_cannot_be_checked(containers, client, image, path, reason):
    other = containers.derive(image, f"{PLAIN_SYSTEM_PYTHON}\nENV PATH={path}")
    done = vllm_images("doctor", other)
    assert (done.returncode, reason in done.stderr) == (2, True), done.stderr
    assert client.containers.list(all=True, filters={"ancestor": other}) == []


def test_an_unknown_image_is_not_pulled(engine):
    with pytest.raises(ToolError, match="no image named"):
        doctor(engine, "vllm-images-test-absent", as_json=False, gpu=False)
