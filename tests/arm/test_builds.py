"""Both real Dockerfiles, built for arm64 under QEMU from the tiny locks."""

import pytest

from support import builds, emulated
from support.command import fails, succeeds
from support.containers import wait_for
from support.stand_ins import MISSING_LIBRARY, stand_in_vllm
from vllm_images.build.request import dockerfile
from vllm_images.network import Network
from vllm_images.serve.plan import Plan
from vllm_tools.spec.devices import DEVICES, IMAGE_TARGETS

RULE = """--drop 'decord; platform_machine == "aarch64"'"""


@pytest.fixture(scope="module")
def image_of(engine, inputs):
    def build(device, target="vllm-openai"):
        options, variables = inputs[device]
        if not engine.inspect_image(tag := f"{target}:tiny-{device}"):
            succeeds(emulated.build(engine, *options, f"--target={target}", f"--tag={tag}", env=variables))
        return tag

    return build


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("target", IMAGE_TARGETS)
def test_each_target_is_built_for_arm_and_has_no_decord(device, target, image_of, engine, containers):
    image = image_of(device, target)
    assert engine.inspect_image(image)["Architecture"] == "arm64"
    # The loader would complain here of a library in LD_PRELOAD that is x86's.
    assert containers.run(image, ["-m"], entrypoint=["uname"]).output == "aarch64\n"
    versions, facts = builds.installed(containers, image), builds.facts(containers, image)
    assert ("iniconfig" in versions) == (target != "vllm-openai")
    assert not {"decord", "intel-openmp", "triton"} & versions.keys()
    assert (facts["arch"], facts["device"]) == ("aarch64", device)
    assert "decord" in facts["left_out"]


def test_uv_takes_nvidias_arm_wheel_for_this_platforms(image_of, containers):
    said = containers.run(image_of("cuda"), ["pip", "check"], entrypoint=["uv"], timeout=600).output
    assert "Checked " in said
    assert "different platform" not in said


@pytest.mark.parametrize("device", DEVICES)
def test_without_the_rule_decord_stops_the_build(device, engine, inputs, tmp_path):
    text = dockerfile(device).read_text()
    assert RULE in text
    (tmp_path / "Dockerfile").write_text(text.replace(RULE, "--drop nothing"))
    options, variables = inputs[device]
    changes = (f"--file={tmp_path / 'Dockerfile'}", "--target=test-files")
    done = emulated.plain_build(engine, *changes, options=options, env=variables)
    assert done.returncode != 0
    assert "has no file of decord 0.6.0 for aarch64" in done.stderr


def test_the_gate_loads_vllms_libraries_under_emulation_too(engine, inputs, machine, tmp_path):
    stand_in_vllm(tmp_path, needs=MISSING_LIBRARY, machine=machine)
    message = fails(emulated.build(engine, "--tag=refused", f"--wheelhouse={tmp_path}", env=inputs["cpu"][1]))
    assert "libabsent.so.1 is missing" in message
    assert "code: gate-failed" in message


def test_the_launcher_starts_a_server_in_the_dtype_that_serve_picks_for_this_cpu(
    image_of, engine, containers
):
    image = image_of("cpu")
    dtype = Plan(engine, Network(), image, "a/b", (), "cpu").dtype()
    assert dtype == ["--dtype", "float32"]  # Like Apple's M1, the emulated CPU has no bfloat16.
    server = containers.start(image, ["a/b", *dtype], shm_size="1g")
    wait_for(lambda: server.exec_run("vllm-health").exit_code == 0, 120, "a healthy server")
    assert b"SIGILL" not in server.logs()
