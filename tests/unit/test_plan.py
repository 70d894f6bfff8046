"""From build arguments and a wheelhouse to slices, on the committed locks."""

import json
from dataclasses import replace

import pytest

from support.stand_ins import stand_in_triton
from support.wheels import make_wheel
from vllm_images.paths import CONTEXT
from vllm_tools.common.kernels import native_isa
from vllm_tools.plan.choices import choose
from vllm_tools.plan.expected import expected_contents
from vllm_tools.plan.origins import origins
from vllm_tools.plan.pins import read_release
from vllm_tools.plan.slices import later_slice, runtime_slices
from vllm_tools.plan.wheelhouse import read_wheelhouse
from vllm_tools.spec.devices import IMAGE_TARGETS
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import read_lock
from vllm_tools.spec.wheels import sha256

LOCKS = CONTEXT / "requirements"
HOSTS = {"TORCH_INDEX": "https://torch.example.com/cpu"}
PYPI = {"SOURCES": "pypi", "RELEASE": "0.33.0", "KERNELS": "compiled", "TRITON_CPU": "no"}
UPSTREAM = {"SOURCES": "upstream", "RELEASE": "0.35.0", "KERNELS": "prebuilt", "TRITON_CPU": "yes"}
CUDA = {"DEVICE": "cuda", "RELEASE": "0.35.0", "TRITON_KERNELS": "vendored"}


@pytest.fixture
def plan(tmp_path):
    return lambda arguments: choose({"DEVICE": "cpu", "TARGETARCH": "amd64"} | arguments, LOCKS, tmp_path)


def names(pins):
    return [pin.name for pin in pins]


@pytest.mark.parametrize("arguments", [PYPI, CUDA, CUDA | {"TARGETARCH": "arm64"}])
def test_each_pin_is_in_exactly_one_slice(plan, arguments):
    choices = plan(arguments)
    sliced = [pin for pins in runtime_slices(choices, HOSTS).values() for pin in pins]
    assert sorted(names(sliced)) == sorted(read_lock(choices.lock_folder / "runtime.txt", choices.arch))


def test_upstream_takes_each_wheel_from_its_own_host(plan):
    slices = runtime_slices(plan(UPSTREAM), HOSTS | {"GITHUB_MIRROR": "https://mirror.example.com/gh/"})
    assert names(slices["torch"]) == ["torch", "torchaudio", "torchcodec", "torchvision"]
    assert {pin.url for pin in slices["torch"]} == {HOSTS["TORCH_INDEX"]}
    assert slices["triton"][0].url.startswith(
        "https://mirror.example.com/gh/triton-lang/triton-cpu/releases/"
    )
    assert slices["nvidia-dnn"] == slices["nvidia-math"] == []


@pytest.mark.parametrize(
    ("releases", "moved"),
    [
        (("0.33.0", "0.35.0"), ["gpu-kernels", "dependencies"]),
        (("0.35.0", "0.36.0"), ["nccl", "dependencies"]),
    ],
)
@pytest.mark.parametrize("arch", ["amd64", "arm64"])
def test_the_next_cuda_release_keeps_the_torch_and_nvidia_slices(plan, releases, moved, arch):
    old, new = (
        runtime_slices(plan(CUDA | {"RELEASE": each, "TARGETARCH": arch}), HOSTS) for each in releases
    )
    assert [name for name in old if old[name] != new[name]] == moved


def test_on_aarch64_the_gate_does_not_expect_a_decord_that_the_dockerfile_strips(plan, tmp_path):
    (tmp_path / "test.txt").write_text(
        "".join(f"{name}==1 --hash=sha256:{'0' * 64}\n" for name in ("decord", "iniconfig"))
    )
    for name in ("runtime.txt", "dev.txt"):
        (tmp_path / name).touch()
    choices = replace(plan(CUDA | {"TARGETARCH": "arm64"}), lock_folder=tmp_path)
    planned = expected_contents(choices, [], {"runtime": [], "test": [], "dev": []})["vllm-test"]["packages"]
    assert planned.keys() == {"iniconfig", "vllm", "vllm-test-utils"}


def test_what_is_left_out_depends_on_the_architecture_and_on_triton_cpu(plan):
    assert "decord" not in plan(CUDA).facts()["left_out"]
    assert "decord" in plan(CUDA | {"TARGETARCH": "arm64"}).facts()["left_out"]
    assert "triton" in plan(PYPI).facts()["left_out"]
    assert "triton" not in plan(UPSTREAM).facts()["left_out"]


def test_extras_touch_only_their_own_slice(plan):
    plain, more = (runtime_slices(plan(PYPI | {"EXTRAS": extras}), HOSTS) for extras in ("", "ray,audio"))
    assert [name for name in plain if plain[name] != more[name]] == ["extras"]
    assert {"ray", "av"} <= set(names(more["extras"]))


def test_a_wheelhouse_wheel_replaces_its_entry_or_adds_one(plan, tmp_path):
    for name in ("Requests", "pytest", "our_plugin"):
        make_wheel(tmp_path, name, "99")
    stand_in_triton(tmp_path)
    choices = plan(UPSTREAM)
    slices = runtime_slices(choices, HOSTS)
    own = {pin.name: part for part, pins in slices.items() for pin in pins if pin.origin == "wheelhouse"}
    assert own == {
        "requests": "dependencies",
        "triton": "triton",
        "pytest": "wheelhouse",
        "our-plugin": "wheelhouse",
    }
    assert "pytest" not in names(later_slice(choices, "test"))


@pytest.mark.parametrize(
    ("arguments", "wheel", "message"),
    [
        (PYPI | {"RELEASE": "9.9"}, None, "has no lock"),
        (PYPI | {"SOURCES": "auto"}, None, "unknown SOURCES"),
        (CUDA | {"FLASHINFER_KERNELS": "true"}, None, "unknown FLASHINFER_KERNELS"),
        (CUDA | {"IMAGE_USER": "alice"}, None, "no user 'alice'"),
        (PYPI | {"CPU_ISA": "native"}, None, "unknown CPU_ISA"),
        (PYPI | {"EXTRAS": "vidoe"}, None, "unknown extra"),
        (PYPI | {"TARGETARCH": "s390x"}, None, "unknown architecture"),
        (PYPI | {"TARGETARCH": "arm64"}, None, "SOURCES=upstream"),
        (UPSTREAM | {"TARGETARCH": "arm64", "KERNELS": "compiled"}, None, "Compute Library"),
        (PYPI | {"RELEASE": "0.35.0"}, None, "does not start on x86 without triton-cpu"),
        (PYPI | {"TRITON_CPU": "yes"}, None, "do not have triton-cpu"),
        (PYPI | {"KERNELS": "prebuilt"}, None, "no CPU wheel"),
        (UPSTREAM | {"CPU_ISA": "avx2"}, None, "compiles nothing"),
        (PYPI, ("vllm", "0.33.0+cpu"), "nothing is to be compiled"),
        (PYPI, ("triton", "3.8.1+cpu"), "but TRITON_CPU=no"),
        (UPSTREAM, ("triton", "3.8.0"), "is not triton-cpu"),
        (CUDA, ("triton_kernels", "1.0"), "would shadow"),
        (CUDA | {"TRITON_KERNELS": "wheelhouse"}, None, "go together"),
    ],
)
def test_contradictions_are_refused(plan, tmp_path, arguments, wheel, message):
    if wheel:
        make_wheel(tmp_path, *wheel)
    with pytest.raises(ToolError, match=message):
        plan(arguments)


@pytest.mark.parametrize("argument", ["TORCH_INDEX", "PYPI_INDEX", "HF_ENDPOINT", "WITH"])
@pytest.mark.parametrize(
    "url",
    ["https://me:s3cr3t@example.com", "https://me:a/s3cr3t@example.com", "https://example.com?token=s3cr3t"],
)
def test_credentials_in_a_build_argument_are_refused_unprinted(plan, argument, url):
    with pytest.raises(ToolError, match=f"{argument} holds credentials") as refusal:
        plan(UPSTREAM | {argument: url})
    assert "s3cr3t" not in refusal.value.report()


def test_a_wheelhouse_can_serve_both_architectures(tmp_path):
    for arch in ("x86_64", "aarch64"):
        make_wheel(tmp_path, "thing", "1", tag=f"cp313-cp313-manylinux_2_28_{arch}")
    (tmp_path / "README.md").touch()
    assert read_wheelhouse(tmp_path, "aarch64")["thing"].url.endswith("aarch64.whl")


@pytest.mark.parametrize(
    ("filename", "whole", "message"),
    [
        ("thing-2-py3-none-any.whl", True, "two wheels"),
        ("other-1-py3-none-any.whl", False, "damaged"),
        ("other-1-cp311-cp311-linux_x86_64.whl", True, "not a wheel for CPython 3.13"),
        ("other-1%2Bcpu-py3-none-any.whl", True, "not a wheel for"),
        ("other-1.tar.gz", True, "not a wheel for"),
    ],
)
def test_a_bad_wheelhouse_file_is_named(tmp_path, filename, whole, message):
    content = make_wheel(tmp_path, "thing", "1").read_bytes()
    (tmp_path / filename).write_bytes(content if whole else content[:50])
    with pytest.raises(ToolError, match=message) as refusal:
        read_wheelhouse(tmp_path, "x86_64")
    assert filename in refusal.value.cause


@pytest.mark.parametrize(
    "entry", ["six==1.0", "six>=1 --hash=sha256:00", "six @ https://example.com/six.whl"]
)
def test_a_lock_holds_only_hashed_pins(tmp_path, entry):
    (tmp_path / "lock.txt").write_text(entry)
    with pytest.raises(ToolError, match="not a hashed pin"):
        read_lock(tmp_path / "lock.txt", "x86_64")


def test_a_lock_saved_on_windows_reads_the_same(tmp_path):
    lock = LOCKS / "0.35.0/cuda/dev.txt"
    (tmp_path / "dev.txt").write_bytes(lock.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_lock(tmp_path / "dev.txt", "x86_64") == read_lock(lock, "x86_64") != {}


def test_a_newer_lock_format_is_refused(tmp_path):
    (tmp_path / "1.0").mkdir()
    (tmp_path / "1.0/release.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ToolError, match="too new"):
        read_release(tmp_path, "1.0")


@pytest.mark.parametrize(
    ("flags", "isa"),
    [
        ("avx avx2", "avx2"),
        ("avx2 avx512f avx512cd avx512er", "avx2"),
        ("avx2 avx512f avx512dq avx512bw avx512vl avx512_vnni", "avx512"),
        ("avx2 avx512f avx512dq avx512bw avx512vl avx512_bf16", "avx512bf16"),
    ],
)
def test_native_is_the_extension_that_vllm_imports(flags, isa):
    assert native_isa(f"processor\t: 0\nflags\t\t: fpu {flags}\n") == isa


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1}', '{"format": "1"}'])
def test_a_damaged_release_record_is_named(tmp_path, text):
    (tmp_path / "1.0").mkdir()
    (tmp_path / "1.0/release.json").write_text(text)
    with pytest.raises(ToolError, match=r"release\.json is damaged"):
        read_release(tmp_path, "1.0")


@pytest.mark.parametrize("content", [b"\xff\x00\x01", b"<<<<<<< HEAD\n", None])
def test_a_damaged_or_missing_lock_is_named(tmp_path, content):
    if content:
        (tmp_path / "runtime.txt").write_bytes(content)
    with pytest.raises(ToolError, match=r"runtime\.txt"):
        read_lock(tmp_path / "runtime.txt", "x86_64")


@pytest.mark.parametrize("name", ["other-1-py3-none-any.whl.part", "Unconfirmed 1.crdownload"])
def test_an_unfinished_download_in_the_wheelhouse_is_named(tmp_path, name):
    make_wheel(tmp_path, "thing", "1")
    (tmp_path / name).touch()
    with pytest.raises(ToolError, match=f"{name} in the wheelhouse is an unfinished download"):
        read_wheelhouse(tmp_path, "x86_64")


def test_a_wheel_in_a_subfolder_is_refused_unless_that_is_hidden(tmp_path):
    make_wheel(tmp_path, "other", "1")
    make_wheel(tmp_path / ".old", "other", "0")
    assert list(read_wheelhouse(tmp_path, "x86_64")) == ["other"]
    make_wheel(tmp_path / "linux/x86", "thing", "1")
    with pytest.raises(ToolError, match="in subfolders, such as linux/x86/thing-1"):
        read_wheelhouse(tmp_path, "x86_64")


def test_a_broken_link_in_the_wheelhouse_is_named(tmp_path):
    (tmp_path / "thing-1-py3-none-any.whl").symlink_to("/nowhere/thing.whl")
    with pytest.raises(ToolError, match="is a link to /nowhere"):
        read_wheelhouse(tmp_path, "x86_64")


def test_a_wheel_of_another_vllm_needs_its_own_label(plan, tmp_path):
    make_wheel(tmp_path, "vllm", "0.36.0.dev1+mine")
    with pytest.raises(ToolError, match=r"Fix: set VLLM_VERSION=0\.36\.0\.dev1$"):
        plan(CUDA | {"VLLM_VERSION": "0.35.0"})
    assert plan(CUDA | {"VLLM_VERSION": "0.36.0.dev1"}).vllm_version == "0.36.0.dev1+mine"


def test_the_plan_names_the_lock_files_in_use_and_the_private_wheels(plan, tmp_path):
    for name in ("acme", "aiohttp"):
        make_wheel(tmp_path, name, "9")
    made = origins(
        plan(PYPI | {"EXTRAS": "ray", "WITH": "timm\nBy_URL @ https://example.com/a.whl"}), "vllm-openai"
    )
    names = ("0.33.0/cpu-pypi/extra-ray.txt", "0.33.0/cpu-pypi/runtime.txt", "0.33.0/release.json")
    assert made["lock"] == {name: sha256(LOCKS / name) for name in names}
    assert made["private"] == ["acme", "by-url"]


def test_each_target_expects_its_own_packages_and_never_the_generic_triton(plan):
    choices = plan(PYPI | {"EXTRAS": "ray"})
    runtime = [pin for pins in runtime_slices(choices, HOSTS).values() for pin in pins]
    expected = expected_contents(choices, runtime, {"runtime": ["g++"], "test": ["git"], "dev": ["cmake"]})
    serving, test, dev = (expected[target]["packages"].keys() for target in IMAGE_TARGETS)
    assert {"vllm", "torch", "ray"} < serving < test < dev
    assert ("pytest" in test - serving, "pre-commit" in dev - test, "triton" in dev) == (True, True, False)
    assert expected["vllm-test"]["debian"] == ["g++", "git"]
