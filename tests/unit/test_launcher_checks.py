"""Each start-up check, on made-up machines: silent, warning and refusing."""

import errno
import os
from types import SimpleNamespace

import pytest

from support.launcher import POD, assert_outcome, machine, start
from vllm_tools.image.start import caches, check_cpu, check_gpu, check_storage, checks
from vllm_tools.image.start.findings import GIB, MIB, message
from vllm_tools.spec.devices import DEVICES

AVX512 = "avx2 avx512f avx512vl avx512bw avx512dq"
UNBOUND = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
MEMINFO = {"/proc/meminfo": f"MemTotal: {256 << 20} kB\nMemAvailable: {250 << 20} kB\n"}


@pytest.mark.parametrize(
    ("flags", "built", "expected"),
    [
        ("sse avx2", ["avx2"], None),
        ("sse", ["avx2"], "error: no AVX2"),
        ("avx2", ["avx512"], "error: loads its avx2 kernels"),
        (AVX512, ["avx2"], "error: --cpu-isa all"),
        (AVX512, ["avx512"], None),
        (AVX512 + " avx512_bf16", ["avx2", "avx512"], "error: loads its avx512bf16 kernels"),
        ("", ["avx2"], None),
    ],
)
def test_instruction_set(tmp_path, flags, built, expected):
    system = machine(tmp_path, {"/proc/cpuinfo": f"processor\t: 0\nflags\t\t: {flags}\n\n"})
    assert_outcome(check_cpu.instruction_set(start(system, cpu_isa=built)), expected)


@pytest.mark.parametrize(
    ("saved", "words", "environ", "in_torch", "expected"),
    [
        ("torch_aot_compile", "", {}, "", "warning: set FAST_START=1"),
        ("nothing", "", {}, "", None),
        ("torch_aot_compile", "--enforce-eager", {}, "", None),
        ("torch_aot_compile", "", {"VLLM_USE_AOT_COMPILE": "1"}, "", None),
        ("torch_aot_compile", "", {"FAST_START": "1"}, "", None),
        ("torch_aot_compile", "", {}, "def finalize_loading(self): ...", None),
    ],
)
def test_warm_start(tmp_path, saved, words, environ, in_torch, expected):
    (tmp_path / "torch_compile_cache" / saved).mkdir(parents=True)
    files = {
        "vllm/compilation/decorators.py": "loaded.compiled_fn.finalize_loading(config)",
        "torch/_dynamo/aot_compile_types.py": in_torch,
    }
    attempt = start(machine(tmp_path, files), words, environ | {"VLLM_CACHE_ROOT": str(tmp_path)})
    assert_outcome(check_cpu.warm_start(attempt._replace(site=str(tmp_path))), expected)


@pytest.mark.parametrize(
    ("features", "words", "expected"),
    [("fp asimd", "", "warning: --dtype float32"), ("fp bf16", "", None), ("fp", "--dtype float32", None)],
)
def test_arm_without_bfloat16(tmp_path, features, words, expected):
    arm = start(machine(tmp_path, {"/proc/cpuinfo": f"Features\t: {features}\n"}), words, arch="aarch64")
    assert_outcome([*check_cpu.arm_bfloat16(arm), *check_cpu.instruction_set(arm)], expected)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ({}, "warning: https://example.com/triton.whl"),
        ({"triton_cpu_required": True}, "error: does not start on x86"),
        ({"triton_cpu": True}, None),
        ({"arch": "aarch64"}, None),
    ],
)
def test_triton_cpu(tmp_path, image, expected):
    assert_outcome(check_cpu.triton_cpu(start(machine(tmp_path), **image)), expected)


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"], ids=["v2", "v1"])
@pytest.mark.parametrize(
    ("limit", "words", "environ", "expected"),
    [
        (8 * GIB, "", {}, "warning: --kv-cache-memory-bytes 2G"),
        (8 * GIB, "--kv-cache-memory-bytes 2G", {}, None),
        (8 * GIB, "--gpu-memory-utilization 0.5", {}, None),
        (8 * GIB, "--kv-cache-memory-bytes 7G", {}, "warning: lower --kv-cache-memory-bytes"),
        (8 * GIB, "--kv-cache-memory-bytes 1G", {"VLLM_CPU_KVCACHE_SPACE": "40"}, "error: lower VLLM_CPU"),
        (8 * GIB, "--kv-cache-memory-bytes 9G", POD, "error: resources.limits.memory"),
        (64 * GIB, "", {}, None),
        ("max", "", {}, None),
        (9223372036854771712, "", {}, None),
    ],
)
def test_memory(tmp_path, file, limit, words, environ, expected):
    system = machine(tmp_path, MEMINFO | {f"/sys/fs/cgroup/{file}": f"{limit}\n"})
    assert_outcome(check_cpu.memory(start(system, words, environ)), expected)


@pytest.mark.parametrize(
    ("files", "environ", "expected"),
    [
        ({"cpu.max": "250000 100000"}, {}, "warning: --cpuset-cpus 0,1 "),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, {}, "warning: 0.5 of 8"),
        ({"cpu.max": "250000 100000"}, {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}, None),
        ({"cpu.max": "400000 100000"}, POD, "warning: nobind and OMP_NUM_THREADS=3 in the container's env"),
        ({"cpu.max": "400000 100000"}, UNBOUND | {"OMP_NUM_THREADS": "4"}, None),
        (
            {"cpu.max": "200000 100000"},
            UNBOUND | {"OMP_NUM_THREADS": "3"} | POD,
            "warning: resources.limits.cpu",
        ),
        ({"cpu.max": "800000 100000"}, {}, None),
        ({"cpu.max": "max 100000"}, {}, None),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, None),
        ({}, {}, None),
    ],
)
def test_cpu_quota(tmp_path, monkeypatch, files, environ, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    system = machine(tmp_path, {f"/sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()})
    assert_outcome(check_cpu.cpu_quota(start(system, environ=environ)), expected)


@pytest.mark.parametrize(
    ("device", "free", "words", "expected"),
    [
        ("cpu", 64, "", "error: --shm-size 1g"),
        ("cpu", 300, "", "warning: need 400 MiB"),
        ("cpu", 1024, "", None),
        ("cuda", 64, "", None),
        ("cuda", 64, "-tp 8", "error: --shm-size 3g"),
        ("cuda", 64, "-tp 2 --distributed-executor-backend ray", "warning: --shm-size"),
    ],
)
def test_shared_memory(tmp_path, monkeypatch, device, free, words, expected):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=free, f_frsize=MIB))
    system = machine(tmp_path, {"/dev/shm/file": ""})
    assert_outcome(check_storage.shared_memory(start(system, words, device=device)), expected)


@pytest.mark.parametrize(("words", "expected"), [("", "error: --gpus all"), ("-dpl 0", None)])
def test_no_driver(tmp_path, words, expected):
    assert_outcome(check_gpu.gpu(start(machine(tmp_path), words), str(tmp_path / "none.so")), expected)


def test_no_driver_in_a_pod(tmp_path):
    findings = check_gpu.gpu(start(machine(tmp_path), environ=POD), str(tmp_path / "none.so"))
    assert_outcome(findings, "error: nvidia.com/gpu: 1 to resources.limits")


def everything(tmp_path, device, **environ):
    """All findings on a machine that suits neither the CPU image nor the CUDA image."""
    system = machine(tmp_path, {"/proc/cpuinfo": "flags : sse\n"})
    environ = {"XDG_CACHE_HOME": str(tmp_path), **environ}
    environ |= caches.variables(environ, 2000, system)
    return "\n".join(map(message, checks.run(start(system, environ=environ, device=device))))


def test_every_device_has_checks():
    assert set(checks._BY_DEVICE) == set(DEVICES)


def test_an_unknown_device_gets_no_other_devices_checks(tmp_path):
    report = everything(tmp_path, "rocm")
    assert not any(word in report for word in ("AVX2", "triton-cpu", "GPU", "/dev/shm"))


def test_a_broken_mount_costs_only_the_checks_that_touch_it(tmp_path, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, "Stale file handle", path)

    monkeypatch.setattr(os, "statvfs", stale)
    report = everything(tmp_path, "cpu")
    assert "warning: The check free_space could not finish" in report
    assert "no AVX2" in report
