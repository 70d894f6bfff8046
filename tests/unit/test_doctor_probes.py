"""The probes' judgements, as far as they need neither torch nor an image."""

import shutil
import subprocess
import sys

import pytest

from vllm_tools.image.verify.doctor.context import Context
from vllm_tools.image.verify.doctor.probes import cublas, libraries, mxfp4, nvcc, triton_backend, vllm_op
from vllm_tools.image.verify.doctor.probes.compiler import CompileError
from vllm_tools.steps import cuda_home

needs_gcc = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc"
)


def library(path, source="int f(void) { return 1; }", *flags):
    path.parent.mkdir(exist_ok=True)
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{path.name}",
        "-o",
        path,
        "-xc",
        "-",
        "-xnone",
        *flags,
    ]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def user_of(needed, path):
    return library(path, "int f(void); int g(void) { return f(); }", needed)


@needs_gcc
@pytest.mark.parametrize(
    ("device", "version", "status"),
    [("cuda", "13, 1, 1", "fault"), ("cuda", "13, 8, 2", "ok"), ("cpu", "13, 1, 1", "skipped")],
)
def test_the_cublas_that_torch_links_is_judged_though_no_wheel_holds_it(
    tmp_path, monkeypatch, device, version, status
):
    source = (
        f"int cublasGetProperty(int which, int *value) {{ *value = (int[]){{{version}}}[which]; return 0; }}"
    )
    system = library(tmp_path / "a toolkit/libcublas.so.13", source)
    flags = ("-Wl,--no-as-needed", system, f"-Wl,-rpath,{system.parent}")
    library(tmp_path / "torch/libtorch_cuda.so", "", *flags)
    monkeypatch.syspath_prepend(tmp_path)
    (finding,) = cublas.probe(Context("0.35.0", device, False, str(tmp_path)))
    assert finding.status == status
    assert (f"{system} is 13.1.1, in the faulty range >=12.8.3,<13.6.3" in finding.details) == (
        status == "fault"
    )


@needs_gcc
def test_a_library_must_be_found_on_the_system_or_in_a_package(tmp_path):
    user = user_of(library(tmp_path / "other" / "libneeded.so.1"), tmp_path / "user.so")
    assert libraries.unresolved([user], {tmp_path / "other"}) == []
    assert libraries.unresolved([user], set()) == ["libneeded.so.1 is missing (affects user.so)"]


@needs_gcc
def test_a_library_may_be_in_the_folder_beside_torch(tmp_path, monkeypatch):
    user = user_of(library(tmp_path / "torch.libs" / "libgomp-947d5fa1.so.1"), tmp_path / "user.so")
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path))
    assert libraries.unresolved([user], set()) == []


@needs_gcc
def test_the_driver_may_be_missing(tmp_path):
    user = user_of(library(tmp_path / "other" / "libcuda.so.1"), tmp_path / "user.so")
    assert libraries.unresolved([user], set()) == []


@needs_gcc
def test_a_library_that_is_too_old_is_named(tmp_path):
    def provide(version):
        (tmp_path / "map").write_text(f"{version} {{ global: f; }};")
        return library(
            tmp_path / "libold.so", "int f(void) { return 1; }", f"-Wl,--version-script={tmp_path}/map"
        )

    user = user_of(provide("NEW_2"), tmp_path / "user.so")
    provide("OLD_1")
    (problem,) = libraries.unresolved([user], {tmp_path})
    assert "libold.so is too old: it lacks NEW_2" in problem


@needs_gcc
def test_a_damaged_library_and_a_bad_preload_are_named(tmp_path, monkeypatch):
    (damaged := tmp_path / "damaged.so").write_bytes(b"\x7fELF")
    assert "damaged.so is damaged" in libraries.unresolved([damaged], set())[0]
    sound = library(tmp_path / "sound.so")
    monkeypatch.setenv("LD_PRELOAD", "libgone.so")
    assert "libgone.so, named in LD_PRELOAD" in libraries.unresolved([sound], set())[0]


@pytest.mark.parametrize(
    ("version", "machine", "status"),
    [
        ("0.33.0+cpu", "x86_64", "warning"),
        ("0.9.2+cpu", "x86_64", "warning"),
        ("0.34.0rc1+cpu", "x86_64", "fault"),
        ("1.0.0+cpu", "x86_64", "fault"),
        ("0.35.0+cpu", "aarch64", "skipped"),
    ],
)
def test_missing_triton_cpu_weighs_what_the_release_makes_of_it(version, machine, status):
    assert triton_backend.without_cpu_backend(version, machine).status == status


@pytest.mark.parametrize(("error", "status"), [(0.002, "ok"), (0.01, "fault"), (float("nan"), "fault")])
def test_mxfp4_must_be_within_one_percent_in_every_case(error, status):
    assert mxfp4.judge({"dense": 0.001, "routed": error}, "a GPU").status == status


@pytest.mark.parametrize("module", [mxfp4, vllm_op])
def test_gpu_work_is_skipped_with_its_reason(module, tmp_path):
    (finding,) = module.probe(Context("0.35.0", "cuda", False, str(tmp_path)))
    assert (finding.status, finding.summary) == ("skipped", "needs a GPU: pass --gpu")


def test_no_nvcc_is_a_warning_and_a_broken_one_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    context = Context("0.35.0", "cuda", False, str(tmp_path))
    assert [finding.status for finding in nvcc.probe(context)] == ["warning"]
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho 'cicc: not found' >&2; exit 1")
    (tmp_path / "bin/nvcc").chmod(0o755)
    with pytest.raises(CompileError, match="cicc: not found"):
        list(nvcc.probe(context))


@pytest.fixture
def wheels(tmp_path):
    for name in [*cuda_home.REQUIRED, "lib/libcudart.so.13", "lib/libnvrtc-builtins.so.13.0"]:
        (path := tmp_path / "wheels" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return tmp_path / "wheels"


def test_cuda_home_adds_the_toolkits_names_outside_the_wheels(wheels, tmp_path):
    before = sorted(wheels.rglob("*"))
    cuda_home.link_toolkit(wheels, home := tmp_path / "cuda")
    assert (home / "lib64/libcudart.so").resolve() == wheels / "lib/libcudart.so.13"
    assert (home / "lib/libnvrtc-builtins.so").resolve() == wheels / "lib/libnvrtc-builtins.so.13.0"
    assert (home / "bin/..").resolve() == home
    assert sorted(wheels.rglob("*")) == before


def test_cuda_home_refuses_a_missing_wheel_and_an_existing_toolkit(wheels, tmp_path):
    with pytest.raises(cuda_home.ToolkitError, match="exists already"):
        cuda_home.link_toolkit(wheels, tmp_path)
    (wheels / "nvvm/bin/cicc").unlink()
    with pytest.raises(cuda_home.ToolkitError, match="nvidia-nvvm"):
        cuda_home.link_toolkit(wheels, tmp_path / "cuda")
    assert not (tmp_path / "cuda").exists()
