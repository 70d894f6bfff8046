"""Compiling vLLM's CUDA kernels: a tiny tree goes through the real stages, with NVIDIA's real compiler."""

import json
import os
import shutil
import zipfile

import pytest

from support import builds, tiny_source
from support.command import fails, succeeds, vllm_images
from support.sources import unpack_release
from support.stand_in_driver import compile_driver
from support.tiny_source import MAIN, MOE, cutlass_checkout, patch
from vllm_tools.common.kernels import record
from vllm_tools.common.wheel.archive import requires_dist
from vllm_tools.spec.devices import RELEASE

pytestmark = pytest.mark.cuda
slow = pytest.mark.slow

SUM_IS_42 = ("csrc/moe/sum.cuh", "SUM 1", "SUM 42")
NEW_PIN = ("CMakeLists.txt", "v4.7.1", "v4.9.1")


def answer(extension):
    """A command that prints what the extension, as Python would find it, returns."""
    path = f"importlib.util.find_spec('vllm.{extension}').origin"
    source = f"import ctypes, importlib.util; print('answer', ctypes.CDLL({path}).answer())"
    return f'LD_LIBRARY_PATH=/usr/local/cuda/lib64 python -c "{source}"'


def shell(containers, image, script, **options):
    return containers.run(image, ["-ec", script], entrypoint=["bash"], **options)


@pytest.fixture(scope="module")
def tiny(engine, tmp_path_factory):
    with tiny_source.tiny_release(tmp_path_factory.mktemp("tiny release")) as release:
        yield release


@pytest.fixture(scope="module")
def patched(tiny, module_containers, tmp_path_factory):
    """An image with a change to the MoE extension, and what its build said."""
    tag = builds.new_tag(module_containers)
    options = ["--gpu", "h100", "--patch", patch(tmp_path_factory.mktemp("patch"), *SUM_IS_42), "--tag", tag]
    return tag, succeeds(vllm_images("build", *tiny.options, *options, env=tiny.environment))


@pytest.fixture
def export(tiny, tmp_path):
    def run(*options):
        target = ["--target", "vllm-wheel", "--output", tmp_path / "dist"]
        return vllm_images("build", *tiny.options, *target, *options, env=tiny.environment)

    return run


def exported(tmp_path):
    (wheel,) = (tmp_path / "dist").iterdir()
    return wheel, record.Compiled.parse(zipfile.Path(wheel, record.FILE).read_text())


def test_a_patch_compiles_its_extension_and_leaves_the_others(patched, tiny, containers):
    image, said = patched
    assert shell(containers, image, answer(MOE)).stdout == "answer 42\n"
    main = f"vllm/{MAIN}.abi3.so"
    source = f"import sysconfig; print(list(open(sysconfig.get_path('purelib') + '/{main}', 'rb').read()))"
    assert bytes(builds.run_json(containers, image, source)) == zipfile.Path(tiny.wheel, main).read_bytes()
    assert f"Compiled: {MOE}. The other extensions are the release's." in said
    assert "CUTLASS is 4.8.1, and vLLM pins 4.7.1" in said


def test_the_image_names_its_gpus(patched, client, containers):
    labels, facts = client.images.get(patched[0]).labels, builds.facts(containers, patched[0])
    assert (labels["vllm-images.kernels"], labels["vllm-images.gpu"]) == ("changed", "9.0a")
    assert (facts["kernels"], facts["gpus"]) == ("changed", ["9.0a"])


def test_the_launcher_refuses_another_gpu(patched, containers, tmp_path):
    compile_driver(tmp_path / "driver/libcuda.so.1")
    volumes = {str(tmp_path / "driver"): {"bind": "/usr/local/nvidia/lib64", "mode": "ro"}}
    result = containers.run(patched[0], ["a/model"], volumes=volumes, environment={"STAND_IN_GPU": "80"})
    assert result.code != 0
    assert "compiled for compute capability 9.0, and not for" in result.stderr
    assert "--gpu 8.0" in result.stderr


def test_a_change_with_no_gpu_named_is_refused(export, tmp_path):
    assert "--gpu" in fails(export("--patch", patch(tmp_path, *SUM_IS_42)))


def test_a_new_cutlass_pin_needs_that_cutlass(export, tmp_path):
    options = ["--gpu", "a100", "--gpu", "h100", "--patch", patch(tmp_path, *NEW_PIN)]
    assert "CUTLASS 4.9.1 with --cutlass DIR" in fails(export(*options))
    said = succeeds(export(*options, "--cutlass", cutlass_checkout(tmp_path / "my cutlass", 9)))
    assert "CUTLASS is" not in said
    assert exported(tmp_path)[1] == ([MAIN, MOE, "spinloop"], ["8.0", "9.0a"], "4.9.1", "4.9.1", [])


@slow
def test_an_external_projects_change_is_refused_and_a_wheel_is_the_way(export, tiny, containers, tmp_path):
    change = patch(tmp_path, "cmake/external_projects/attention.cmake", "v1", "v2")
    assert "--wheelhouse DIR" in fails(export("--gpu", "h100", "--patch", change))
    wheelhouse = shutil.copytree(tiny.options[-1], tmp_path / "wheels")
    shutil.copy(tiny.wheel, wheelhouse)
    options = ["--wheelhouse", wheelhouse, "--patch", change, "--tag", builds.new_tag(containers)]
    said = succeeds(vllm_images("build", "--device", "cuda", *options, env=tiny.environment))
    assert "The kernels are those of your vLLM wheel" in said


@slow
def test_the_exported_wheel_serves_a_later_build(export, tiny, containers, tmp_path):
    succeeds(export("--gpu", "h100", "--compile-kernels"))
    wheel, compiled = exported(tmp_path)
    assert compiled.extensions == [MAIN, MOE, "spinloop"]
    assert wheel.name == f"vllm-{RELEASE}-cp311-abi3-linux_x86_64.whl"
    needs = requires_dist(zipfile.Path(wheel, f"vllm-{RELEASE}.dist-info/METADATA").read_bytes())
    assert {each.url for each in needs} == {None}
    wheelhouse = shutil.copytree(tiny.options[-1], tmp_path / "wheels")
    shutil.copy(wheel, wheelhouse)
    image = builds.build(containers, "--device", "cuda", "--wheelhouse", wheelhouse, env=tiny.environment)
    assert shell(containers, image, answer(MAIN)).stdout == "answer 8\n"


@slow
@pytest.mark.parametrize(
    ("change", "expected", "gpus"),
    [
        (("csrc/spinloop.cpp", "1", "2"), "Compiled: spinloop.", []),
        (
            ("csrc/other_gpu.cu", "only", "just"),
            "Without effect: no extension reads csrc/other_gpu.cu",
            ["9.0a"],
        ),
    ],
)
def test_a_wheel_is_bound_to_its_gpus_unless_the_change_holds_on_all(
    export, tmp_path, change, expected, gpus
):
    said = succeeds(export("--gpu", "h100", "--patch", patch(tmp_path, *change)))
    assert expected in said
    assert exported(tmp_path)[1].gpus == gpus


@pytest.mark.slow
def test_one_of_vllms_real_files_compiles(same_choices, containers, tmp_path):
    """CI has no vllm-dev for CUDA, so the three tools of the compile stage are added to vllm-openai."""
    image = builds.build(
        containers, *same_choices, "--apt", "cmake", "--apt", "ccache", "--apt", "ninja-build"
    )
    volumes = {str(unpack_release(same_choices[3], tmp_path)): {"bind": "/release", "mode": "ro"}}
    script = "cp -r /release vllm; cd vllm; vllm-rebuild --gpu h100 --check csrc/activation_kernels.cu"
    result = shell(containers, image, script, volumes=volumes, user="0", timeout=900)
    assert result.code == 0, result.output[-3000:]
    assert "Compiled 1 of 1 files" in result.stdout


@pytest.fixture(scope="module")
def tiny_dev(tiny, module_containers):
    return builds.build(module_containers, *tiny.options, "--target", "vllm-dev", env=tiny.environment)


@slow
@pytest.mark.parametrize(
    ("edit", "extensions"),
    [
        ("sed -i 's/SHARED 0/SHARED 1/' csrc/common.h", f"{MAIN}, {MOE}"),
        ("sed -i 's/= 1/= 2/' csrc/moe/generate.py", MOE),
        ("touch csrc/new.cpp; sed -i 's|csrc/main.cu|& csrc/new.cpp|' CMakeLists.txt", MAIN),
        ("echo 'target_link_options(spinloop PRIVATE -s)' >> CMakeLists.txt", "spinloop"),
        ("echo 'extension(new csrc/spinloop.cpp)' >> CMakeLists.txt", "new"),
        ("echo '# a comment' >> cmake/extension.cmake", None),
    ],
)
def test_vllm_rebuild_compiles_what_a_change_touches(tiny_dev, containers, edit, extensions):
    result = shell(containers, tiny_dev, f"{edit}; vllm-rebuild --gpu h100")
    assert result.code == 0, result.output
    assert (f"Compiling for 9.0a: {extensions}.\n" if extensions else "nothing is compiled") in result.stdout


@slow
def test_a_contributors_loop_ends_in_a_patch_that_builds(tiny_dev, export, containers, tmp_path):
    script = f"""
sed -i 's/SUM 1/SUM 7/' csrc/moe/sum.cuh
vllm-rebuild --gpu h100 --check csrc/moe/sum.cuh; vllm-rebuild; {answer(MOE)}
git diff > /tmp/mine.patch; git checkout --quiet .; rm -r build; vllm-rebuild --gpu h100; {answer(MOE)}
test -z "$(git status --short)"
echo ====; cat /tmp/mine.patch; echo ====; cat build/compile_commands.json
"""
    result = shell(containers, tiny_dev, script)
    assert result.code == 0, result.output
    log, diff, commands = result.stdout.split("====\n")
    assert "csrc/moe/sum.cuh compiles, as part of csrc/moe/sum.cu." in log
    assert [line for line in log.splitlines() if line.startswith("answer")] == ["answer 7", "answer 1"]
    assert "/workspace/vllm/csrc/moe/sum.cu" in [entry["file"] for entry in json.loads(commands)]
    (tmp_path / "mine.patch").write_text(diff)
    succeeds(export("--gpu", "h100", "--patch", tmp_path / "mine.patch"))
    assert exported(tmp_path)[1].extensions == [MOE]


@slow
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("vllm-rebuild", "add --gpu ARCH"),
        ("vllm-rebuild --isa avx2", "--isa does not apply to the cuda image"),
        ("vllm-rebuild --gpu h100 --check absent.cu", "absent.cu is not a file"),
        ("vllm-rebuild --gpu h100 --check csrc/other_gpu.cu", "is part of no extension"),
        ("echo oops >> csrc/main.cu; vllm-rebuild --gpu h100 --check csrc/main.cu", "compile-failed"),
        ("rm csrc/moe/sum.cuh; vllm-rebuild --gpu h100", "compile-failed"),
        (
            "echo 'int f(); int g() { return f(); }' >> csrc/spinloop.cpp; vllm-rebuild --gpu t4",
            "does not load",
        ),
        ("setpriv --reuid 1234 vllm-rebuild --gpu h100", "cannot be written by user 1234"),
        ("chmod 777 .; mkdir build; setpriv --reuid 1234 vllm-rebuild --gpu h100", "build cannot be written"),
    ],
)
def test_vllm_rebuild_says_what_is_wrong(tiny_dev, containers, script, expected):
    result = shell(containers, tiny_dev, script)
    assert result.code == 1, result.output
    assert expected in result.stderr
    assert "Traceback" not in result.stderr


@slow
def test_an_ordinary_user_rebuilds_a_mounted_checkout_with_a_mounted_cutlass(
    tiny_dev, tiny, containers, tmp_path
):
    checkout, user = shutil.copytree(tiny.tree, tmp_path / "my vllm"), os.getuid() or 1234
    for path in (checkout, *checkout.rglob("*")):
        shutil.chown(path, user)
    volumes = {
        str(checkout): {"bind": "/workspace/vllm", "mode": "rw"},
        str(cutlass_checkout(tmp_path / "cutlass", 7)): {"bind": "/opt/cutlass", "mode": "ro"},
    }
    script = f"vllm-rebuild --gpu l4 --all; {answer(MAIN)}"
    result = shell(containers, tiny_dev, script, volumes=volumes, user=f"{user}:{user}")
    assert result.stdout.endswith("answer 7\n"), result.output


@slow
def test_a_generator_runs_again_after_a_change(tiny_dev, containers):
    script = "vllm-rebuild --gpu h100; sed -i 's/= 1/= 2/' csrc/moe/generate.py; vllm-rebuild"
    assert f"Compiling for 9.0a: {MOE}.\n" in shell(containers, tiny_dev, script).stdout


@slow
def test_a_patch_for_another_gpu_is_compiled_when_that_gpu_is_named(tiny, containers, tmp_path):
    change = patch(tmp_path, "csrc/other_gpu.cu", "only", "just")
    options = ["--target", "vllm-dev", "--gpu", "h100", "--patch", change]
    image = builds.build(containers, *tiny.options, *options, env=tiny.environment)
    result = shell(containers, image, "git diff --name-only; vllm-rebuild; vllm-rebuild --gpu b200")
    assert result.stdout.startswith("csrc/other_gpu.cu\n")
    assert "no extension reads csrc/other_gpu.cu on 9.0a" in result.stdout
    assert f"Compiling for 10.0a: {MAIN}.\n" in result.stdout
