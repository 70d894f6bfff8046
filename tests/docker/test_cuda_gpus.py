"""The real wheel and launcher against a stand-in driver: what can load, the ways out, and the run-time settings."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

import docker
from support import builds, manual
from support.command import fails, vllm_images
from support.launcher import SITE, received, stand_in_image
from support.stand_in_driver import compat_package

pytestmark = pytest.mark.cuda

H100 = {"STAND_IN_GPU": "90"}
ON = {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}
MOE = "_moe_C_stable_libtorch"
ASK_THE_DRIVER = """
import ctypes
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value)
"""
SUFFIXES = """
import json, pathlib, subprocess, sys
sys.path.insert(0, "/opt/vllm-images")
from vllm_tools.common.gpu import fatbin

pathlib.Path("/tmp/a.cu").write_text("__global__ void nothing() {}")
pairs = [("80", "compute_80"), ("90a", "sm_90a"), ("120f", "sm_120f")]
targets = [f"-gencode=arch=compute_{arch},code={code}" for arch, code in pairs]
subprocess.run(["nvcc", *targets, "-c", "/tmp/a.cu", "-o", "/tmp/a.o"], check=True)
print(json.dumps(sorted([str(target), ptx] for target, ptx in fatbin.units(pathlib.Path("/tmp/a.o"))[0].code)))
"""


@pytest.fixture
def launcher(session_containers, image):
    return stand_in_image(session_containers, image)


@pytest.fixture
def run(containers, launcher):
    return lambda *words, **options: containers.run(launcher, ["a/model", *words], shm_size="1g", **options)


@pytest.fixture(scope="module")
def record(module_containers, image):
    done = module_containers.run(image, ["/opt/vllm-images/gpu-code.json"], entrypoint=["cat"])
    return json.loads(done.stdout)["extensions"]


@pytest.fixture
def needs_13_2(record):
    if not any(each["ptx"].get("8.0") == "9.2" for each in record[f"{MOE}.abi3.so"]["code"]):
        pytest.skip("this release's PTX is not CUDA 13.2's")


def units(text):
    return sorted(re.findall(r"\d+ of \d+ units of \w+", text))


def test_the_record_agrees_with_nvidias_own_tool(containers, image, record):
    tool, library = f"{SITE}/triton/backends/nvidia/bin/cuobjdump", f"{SITE}/vllm/{MOE}.abi3.so"
    listed = containers.run(image, ["-lelf", "-lptx", library], entrypoint=[tool]).stdout
    recorded = [
        (target.replace(".", "").rstrip("af"), ending)
        for each in record[f"{MOE}.abi3.so"]["code"]
        for ending, kind in (("cubin", "native"), ("ptx", "ptx"))
        for target in list(each[kind]) * each["units"]
    ]
    assert len(recorded) > 30
    assert sorted(recorded) == sorted(re.findall(r"sm_(\d+)[af]?\.(cubin|ptx)", listed))


def test_suffixes_and_ptx_versions_are_read_as_nvcc_writes_them(containers, image):
    assert builds.run_json(containers, image, SUFFIXES) == [["12.0f", None], ["8.0", [9, 0]], ["9.0a", None]]


@pytest.mark.usefixtures("needs_13_2")
def test_an_h100_on_r580_is_told_what_fails_and_a_newer_driver_cures_it(run):
    result = run(environment=H100)
    assert received(result)
    assert f"11 of 34 units of {MOE}" in result.stderr
    assert "R595 or newer" in result.stderr
    assert run(environment=H100 | {"STAND_IN_CUDA": "13020"}).stderr == ""


@pytest.mark.usefixtures("needs_13_2")
def test_the_manual_lists_what_the_launcher_finds(run):
    rows = re.findall(
        r"^\| (\d+)\.(\d)\b[^|]*\| (\d+) \| (\d+) \| (\d+) \|", manual.read("cuda.md"), re.MULTILINE
    )
    assert len(rows) > 2
    for major, minor, *counts in rows:
        said = run(environment={"STAND_IN_GPU": major + minor}).stderr
        found = {name: count for count, name in re.findall(r"(\d+) of \d+ units of (\w+)", said)}
        assert [found.get(name, "0") for name in ("_C_stable_libtorch", MOE, "_vllm_fa2_C")] == counts


@pytest.mark.slow
@pytest.mark.usefixtures("needs_13_2")
def test_the_doctor_and_the_launcher_name_the_same_units(run, containers, launcher):
    result = containers.run(launcher, ["vllm-doctor", "--gpu", "--json"], environment=H100)
    (finding,) = (each for each in json.loads(result.stdout)["findings"] if each["check"] == "gpu-code")
    assert finding["status"] == "fault"
    assert units(" ".join(finding["details"])) == units(run(environment=H100).stderr) != []


@pytest.mark.slow
def test_vllm_accepts_the_attention_backend_that_the_launcher_suggests(run, containers, image, needs_13_2):
    (name,) = re.findall(r"--attention-backend (\w+)", run(environment={"STAND_IN_GPU": "120"}).stderr)
    source = f"from vllm.v1.attention.backends.registry import AttentionBackendEnum as E; print(E[{name!r}].get_path())"
    assert "triton_attn" in containers.python(image, source).stdout


def test_mounted_libraries_reach_the_servers_first_process_only_when_asked_for(run, tmp_path):
    tmp_path.chmod(0o755)
    mounts = [docker.types.Mount("/compat", str(compat_package(tmp_path)), "bind", read_only=True)]
    environment = {"VLLM_CUDA_COMPATIBILITY_PATH": "/compat", "STAND_IN_CODE": ASK_THE_DRIVER} | H100
    assert run(mounts=mounts, environment=environment).stdout.split()[-1] == "13000"
    result = run(mounts=mounts, environment=environment | ON)
    assert (result.stdout.split()[-1], result.stderr) == ("13020", "")


def driver_versions(containers, built, environment):
    result = containers.run(built, ["python", "-c", ASK_THE_DRIVER], environment=environment)
    return result.stdout.strip() or result.stderr.splitlines()[-1]


def test_the_context_adds_libraries_that_only_vllms_switch_brings_in(containers, cuda_lock, tmp_path):
    compat_package(tmp_path / "usr/local/cuda-13.2/compat")
    built = builds.build(containers, *cuda_lock.options, "--cuda-compat", tmp_path, env=cuda_lock.environment)
    assert "libcuda.so.1: cannot open" in driver_versions(containers, built, {})
    assert driver_versions(containers, built, ON) == "13020"
    # The container toolkit would put this folder on the loader's path by itself.
    assert containers.run(built, ["test", "-e", "/usr/local/cuda/compat"]).code == 1


def test_a_context_with_no_driver_fails_the_build(containers, cuda_lock, tmp_path):
    (tmp_path / "cuda-compat-13-2.deb").touch()
    options = [*cuda_lock.options, "--cuda-compat", tmp_path, "--tag", builds.new_tag(containers)]
    assert "bad-cuda-compat" in fails(vllm_images("build", *options, env=cuda_lock.environment))


@pytest.mark.slow
@manual.documented(r"micromamba create .*cuda-compat")
def test_the_manuals_package_is_a_driver_for_cuda_13_2(containers, cuda_lock, tmp_path, command):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    subprocess.run(shlex.split(command), cwd=tmp_path, check=True, capture_output=True)
    options = [*cuda_lock.options, "--cuda-compat", tmp_path / "compat"]
    built = builds.build(containers, *options, env=cuda_lock.environment)
    assert driver_versions(containers, built, ON) == "13020"


def test_a_closed_device_file_is_named_and_the_fix_opens_it(run, tmp_path):
    (file := tmp_path / "nvidiactl").touch()
    file.chmod(0o660)
    options = {"user": "12345:12345", "mounts": [docker.types.Mount("/dev/nvidiactl", str(file), "bind")]}
    options["tmpfs"] = {"/cache": "exec,mode=1777"}
    refused = run(**options)
    assert (refused.code, "may not open /dev/nvidiactl" in refused.stderr) == (78, True), refused.output
    assert run(**options, group_add=re.findall(r"--group-add (\d+)", refused.stderr)).stderr == ""


def test_max_jobs_follows_the_containers_limit_unless_it_is_set(run):
    assert received(run(mem_limit="12g"))["environ"]["MAX_JOBS"] == "1"
    assert received(run(mem_limit="12g", environment={"MAX_JOBS": "9"}))["environ"]["MAX_JOBS"] == "9"


def test_the_cuda_runtime_loads_by_its_bare_name(containers, image):
    source = """
import ctypes, json
ctypes.CDLL("libcudart.so")
ctypes.CDLL("/usr/local/cuda/lib64/libcudart.so.13")
print(json.dumps(sorted({line.split()[-1] for line in open("/proc/self/maps") if "libcuda" in line})))
"""
    result = containers.python(image, source, user="12345", environment={"LD_LIBRARY_PATH": ""})
    assert json.loads(result.stdout) == [f"{SITE}/nvidia/cu13/lib/libcudart.so.13"], result.output


@pytest.mark.parametrize(
    ("environment", "folder"),
    [
        ({}, f"{SITE}/triton/backends/nvidia/bin"),
        pytest.param({"TRITON_PTXAS_BLACKWELL_PATH": ""}, "/usr/local/cuda/bin", marks=pytest.mark.slow),
    ],
    ids=["as built", "without the variable"],
)
def test_triton_keeps_its_own_ptxas_on_blackwell(containers, image, environment, folder):
    source = """
import flashinfer.triton, os
from triton.backends.nvidia.compiler import get_ptxas
print(os.path.dirname(get_ptxas(100).path))
"""
    result = containers.python(image, source, environment=environment)
    assert result.stdout.split()[-1:] == [folder], result.output
