"""The launcher's and the doctor's view of a GPU, through a stand-in driver that the real loader finds."""

import os
import signal
from pathlib import Path

import pytest

from support import gpu_code
from support.launcher import POD, assert_outcome, machine, start
from support.stand_in_driver import compat_package, compile_driver
from vllm_tools.common.gpu import compat, driver, environment
from vllm_tools.common.kernels import record
from vllm_tools.image.start import check_gpu
from vllm_tools.image.start.findings import GIB
from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes import PROBES, sampler
from vllm_tools.image.verify.doctor.runner import run_probes
from vllm_tools.plan import cuda_compat as compat_step
from vllm_tools.spec.errors import ToolError

ON = {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}
H100, RTX_5090 = {"STAND_IN_GPU": "90"}, {"STAND_IN_GPU": "120"}
COMPAT = "usr/local/cuda-13.0/compat"
NVCC = {"/usr/local/cuda/bin/nvcc": ""}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """A folder with the host's driver, the forward-compatibility libraries and vLLM."""
    folder = tmp_path_factory.mktemp("host")
    compile_driver(folder / "driver/libcuda.so.1")
    compat_package(folder / "compat")
    gpu_code.vllm_package(folder)
    return folder


@pytest.fixture
def check(host, tmp_path):
    def findings(environ, words="", files=(), with_compat=False):
        if with_compat:
            (tmp_path / COMPAT).parent.mkdir(parents=True)
            (tmp_path / COMPAT).symlink_to(host / "compat")
        environ = {"LD_LIBRARY_PATH": str(host / "driver")} | environ
        attempt = start(machine(tmp_path, dict.fromkeys(files, "")), words, environ)
        return list(check_gpu.gpu(attempt._replace(site=str(host))))

    return findings


@pytest.mark.parametrize(
    ("environ", "words", "expected"),
    [
        ({}, "", None),
        ({"STAND_IN_GPU": "89"}, "", None),
        (H100, "", "warning: - 2 of 4 units of _moe_C_stable_libtorch (kernels for quantised MoE models"),
        (H100, "", "warning: R595 or newer. On a data-centre GPU, you can instead build with --cuda-compat"),
        (H100, "", "warning: A model that needs one of them fails"),
        (H100 | {"STAND_IN_CUDA": "13010"}, "", "warning: for CUDA 13.2, and this one supports 13.1"),
        (H100 | {"STAND_IN_CUDA": "13020"}, "", None),
        (RTX_5090, "", "warning: most models will fail"),
        (RTX_5090, "", "warning: --attention-backend TRITON_ATTN"),
        (RTX_5090, "--attention-backend TRITON_ATTN", "warning: A model that needs one of them fails"),
        ({"STAND_IN_GPU": "70"}, "", "error: no kernels for the Stand-in (compute capability 7.0)"),
        ({"STAND_IN_CUDA": "12080"}, "", "error: too old: it supports CUDA 12.8"),
        ({"STAND_IN_CUDA": "12080"}, "", "error: R580 or newer"),
        (ON, "", "warning: there are no forward-compatibility libraries"),
    ],
)
def test_the_gpu_and_the_driver_are_compared_with_the_wheel(check, environ, words, expected):
    assert_outcome(check(environ, words), expected)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        (H100, "warning: you can instead set VLLM_ENABLE_CUDA_COMPATIBILITY=1, which uses the libraries in"),
        (H100 | ON, None),
        (H100 | {"VLLM_ENABLE_CUDA_COMPATIBILITY": "0"}, "warning: cannot load"),
        ({"STAND_IN_CUDA": "12080"}, "error: too old"),
        ({"STAND_IN_CUDA": "12080"} | ON, None),
        ({"STAND_IN_COMPAT_ERROR": "804"} | ON, "error: unset VLLM_ENABLE_CUDA_COMPATIBILITY"),
    ],
)
def test_forward_compatibility_is_used_only_when_asked_for(check, environ, expected):
    assert_outcome(check(environ, with_compat=True), expected)


@pytest.mark.parametrize(
    ("compiled_for", "expected"),
    [
        (["8.0", "9.0a"], "error: compiled for compute capability 8.0, 9.0, and not for the Stand-in"),
        (["8.0", "8.6"], None),
        ([], None),
    ],
)
def test_only_recompiled_gpu_code_binds_the_image_to_its_gpus(host, tmp_path, compiled_for, expected):
    gpu_code.vllm_package(tmp_path)
    (tmp_path / record.FILE).write_text(record.Compiled(["spinloop"], compiled_for, "", "", []).text())
    environ = {"LD_LIBRARY_PATH": str(host / "driver"), "STAND_IN_GPU": "86"}
    attempt = start(machine(tmp_path / "root", {}), "", environ)
    assert_outcome(list(check_gpu.gpu(attempt._replace(site=str(tmp_path)))), expected)


@pytest.mark.parametrize(("second", "fatal"), [((7, 0), True), ((8, 0), False)])
def test_the_start_stops_when_no_gpu_has_kernels(check, host, monkeypatch, second, fatal):
    found = driver.ask({"LD_LIBRARY_PATH": str(host / "driver"), "STAND_IN_GPU": "70"}, driver.LIBRARY)
    two = found._replace(gpus=(found.gpus[0], found.gpus[0]._replace(capability=second)))
    monkeypatch.setattr(driver, "ask", lambda *_: two)
    assert {finding.status == "fault" for finding in check({})} == {fatal}


def test_libraries_that_are_too_old_are_no_way_out(tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(compile_driver(tmp_path / "libcuda.so.580.65.06"))
    environ = {compat.PATH_VARIABLE: str(tmp_path)}
    assert f"in {tmp_path} are too old" in compat.ways_out(environ, (13, 2))
    assert f"which uses the libraries in {tmp_path}" in compat.ways_out(environ, (13, 0))


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("/dev/nvidiactl", "error: finds no device"),
        ("/dev/nvidia3", "warning: cannot use the GPU (CUDA error 100)"),
    ],
)
def test_a_driver_that_cannot_start(check, file, expected):
    assert_outcome(check({"STAND_IN_ERROR": "100"}, files=[file]), expected)


@pytest.mark.parametrize(
    ("mode", "group", "environ", "expected"),
    [
        (0o660, 4444, {}, "error: add --group-add 4444."),
        (0o660, 4444, POD, "error: supplementalGroups: [4444]"),
        (0o660, 65534, {}, "error: --group-add keep-groups"),
        (0o600, 4444, {}, "error: let a group read and write"),
    ],
)
def test_closed_device_files_are_named(check, monkeypatch, mode, group, environ, expected):
    real = os.stat

    def status(path, **options):
        is_device = str(path).endswith("nvidia0")
        return os.stat_result((mode, 0, 0, 1, 0, group, 0, 0, 0, 0)) if is_device else real(path, **options)

    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(os, "stat", status)
    findings = check(environ | {"STAND_IN_ERROR": "100"}, files=["/dev/nvidia0"])
    assert_outcome(findings, expected)
    assert f"/dev/nvidia0 (owner 0, group {group}, mode {mode:04o})" in findings[0].summary


@pytest.mark.parametrize(
    ("body", "expected"),
    [("abort();", "warning: it crashed"), ("sleep(30);", "warning: no answer in time")],
)
def test_a_driver_that_crashes_or_hangs_does_not_take_the_launcher_along(
    check, tmp_path, monkeypatch, body, expected
):
    (tmp_path / "fault.c").write_text(
        f"#include <stdlib.h>\n#include <unistd.h>\n__attribute__((constructor)) void fault(void) {{ {body} }}"
    )
    compile_driver(tmp_path / "libcuda.so.1", tmp_path / "fault.c")
    monkeypatch.setattr(driver, "SECONDS", 1 if "sleep" in body else 30)
    monkeypatch.chdir(tmp_path)
    assert_outcome(check({"LD_LIBRARY_PATH": str(tmp_path)}), expected)


def test_a_request_to_stop_ends_the_wait_for_the_driver(check, monkeypatch):
    monkeypatch.setattr(signal, "sigpending", lambda: {signal.SIGTERM})
    assert_outcome(check({}), "warning: no answer in time")


@pytest.mark.parametrize(
    ("built", "gpu", "expected"),
    [("sm80", "89", None), ("sm90a", "75", None), ("sm90a", "89", "warning: build with --gpu 8.9")],
)
def test_modules_for_another_gpu_are_mentioned(check, built, gpu, expected):
    assert_outcome(
        check({"STAND_IN_GPU": gpu}, files=[f"/opt/vllm-images/flashinfer/{built}/file"]), expected
    )


@pytest.mark.parametrize(
    ("files", "environ", "expected"),
    [
        ({"memory.max": 32 * GIB}, {}, "3"),
        ({"memory/memory.limit_in_bytes": 64 * GIB}, {}, "7"),
        ({"memory.max": 2 * GIB}, {}, "1"),
        ({"memory.max": "max"}, {}, "31"),
        ({"cpu.max": "450000 100000"}, {}, "5"),
        ({"memory.max": 32 * GIB}, {"MAX_JOBS": "20"}, None),
        ({"memory.max": 32 * GIB}, {"MAX_JOBS": ""}, "3"),
    ],
)
def test_max_jobs_follows_the_memory_limit(tmp_path, monkeypatch, files, environ, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)), raising=False)
    files = {f"/sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    system = machine(tmp_path, files | NVCC | {"/proc/meminfo": f"MemTotal: {256 << 20} kB\n"})
    assert environment.variables(environ, system).get("MAX_JOBS") == expected


def test_a_cpu_image_gets_no_variables(tmp_path):
    assert environment.variables(ON, machine(tmp_path)) == {}


@pytest.mark.parametrize("inside", [".", "cuda-compat", "usr/local/cuda-13.2/compat"])
def test_the_libraries_are_found_at_any_depth_and_linked_again(tmp_path, inside):
    for link in compat_package(tmp_path / "context" / inside).glob("*.so.1"):
        link.unlink()
    compat_step.install(tmp_path / "context", tmp_path / "out")
    (link,) = tmp_path.glob("out/usr/local/cuda-*/compat/libcuda.so.1")
    assert link.readlink() == Path("libcuda.so.595.45.04")


@pytest.mark.parametrize(
    ("folders", "removed", "message"),
    [
        (["a"], "libcuda.so.595.45.04", "has no libcuda"),
        (["a"], "libnvidia-ptxjitcompiler.so.595.45.04", "no usable libnvidia-ptxjitcompiler.so.1"),
        (["a", "b"], "libcuda.so.1", "several drivers, in a, b"),
    ],
)
def test_a_wrong_folder_is_refused(tmp_path, folders, removed, message):
    for name in folders:
        (compat_package(tmp_path / "context" / name) / removed).unlink()
    with pytest.raises(ToolError, match=message):
        compat_step.install(tmp_path / "context", tmp_path / "out")


@pytest.mark.parametrize(
    ("environ", "status", "words"),
    [
        ({}, "ok", "loaded 4 units"),
        (H100, "fault", "2 of 4 units of _moe_C_stable_libtorch"),
        (H100, "fault", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"),
        (H100 | ON, "ok", "loaded 3 units on the Stand-in (compute capability 9.0); 2 more"),
        ({"STAND_IN_GPU": "70"}, "fault", "no kernels"),
        ({"STAND_IN_CONTEXT_ERROR": "2"}, "unknown", "when no server uses this GPU"),
    ],
)
def test_the_doctor_hands_each_unit_to_the_driver(host, tmp_path, monkeypatch, environ, status, words):
    paths = {"LD_LIBRARY_PATH": host / "driver", "PYTHONPATH": host, compat.PATH_VARIABLE: host / "compat"}
    for name, value in (paths | environ).items():
        monkeypatch.setenv(name, str(value))
    probes = [probe for probe in PROBES if probe.check == "gpu-code"]
    (finding,) = run_probes(probes, Context("0.35.0", "cuda", True, str(tmp_path)), 60)
    assert (finding.status, words in str(finding)) == (status, True), finding


@pytest.mark.parametrize(("distance", "status"), [(0.005, "ok"), (0.05, "fault"), (float("nan"), "fault")])
def test_the_sampler_is_judged_by_its_worst_case(distance, status):
    assert sampler.judge({"top-p": 0.001, "top-k": distance}, "sampling.so").status == status
