"""The CUDA image's deliberate departures from its lock, with stand-in wheels."""

import shutil
from urllib.parse import quote

import pytest

from support import builds
from support.command import fails, succeeds, vllm_images
from support.loopback import answering
from support.wheels import make_wheel
from vllm_tools.spec.devices import RELEASE
from vllm_tools.spec.wheels import sha256

pytestmark = pytest.mark.cuda


OWN_KERNELS = ("triton_kernels", "1.0", {"triton_kernels/__init__.py": "STAND_IN = True\n"})


def test_triton_kernels_is_overridden_only_on_purpose(cuda_lock, client, containers, tmp_path):
    make_wheel(shutil.copytree(cuda_lock.wheelhouse, tmp_path / "wheels"), *OWN_KERNELS)
    options, environment = ("--device", "cuda", "--wheelhouse", tmp_path / "wheels"), cuda_lock.environment
    assert "--override-triton-kernels" in fails(vllm_images("build", *options, env=environment))
    built = builds.build(containers, *options, "--override-triton-kernels", env=environment)
    assert client.images.get(built).labels["vllm-images.triton-kernels"] == "wheelhouse"
    assert (
        builds.run_json(containers, built, "from triton_kernels import STAND_IN; print(int(STAND_IN))") == 1
    )


@pytest.mark.slow
def test_vllm_takes_the_override_of_triton_kernels(same_choices, containers, tmp_path):
    make_wheel(tmp_path, *OWN_KERNELS)
    built = builds.build(containers, *same_choices, "--wheelhouse", tmp_path, "--override-triton-kernels")
    source = """
from vllm.utils.import_utils import import_triton_kernels
import_triton_kernels()
import triton_kernels
print(int(triton_kernels.STAND_IN))
"""
    assert builds.run_json(containers, built, source) == 1


@pytest.mark.slow
def test_a_users_own_vllm_wheel_replaces_the_release(image, containers, tmp_path):
    kernels = "vllm/third_party/triton_kernels"
    names = containers.run(
        image, [f"/opt/venv/lib/python3.13/site-packages/{kernels}"], entrypoint=["ls"]
    ).stdout
    files = {f"{kernels}/{name}": "" for name in names.split() if name.endswith(".py")}
    wheel = make_wheel(
        tmp_path, "vllm", f"{RELEASE}.post1+mine", files | {"vllm/__init__.py": "STAND_IN = True\n"}
    )
    built = builds.build(containers, "--device", "cuda", "--gpu", "none", "--wheelhouse", tmp_path)
    assert builds.installed(containers, built)["vllm"] == f"{RELEASE}.post1+mine"
    assert (
        sha256(wheel) in containers.run(built, ["/opt/vllm-images/lock/vllm.txt"], entrypoint=["cat"]).stdout
    )


def test_flashinfers_kernels_come_from_their_own_index(engine, image, containers, tmp_path):
    version = builds.installed(containers, image)["flashinfer-python"]
    built_for = f"{version}+cu130"
    wheels = [
        make_wheel(tmp_path, "flashinfer-cubin", version),
        make_wheel(
            tmp_path, "flashinfer-jit-cache", built_for, requires=[f"flashinfer-jit-cache-sm90a=={built_for}"]
        ),
        make_wheel(tmp_path, "flashinfer-jit-cache-sm90a", built_for, tag="cp39-abi3-manylinux_2_28_x86_64"),
    ]
    pages = {}
    for wheel in wheels:
        folder = "/whl/cu130" if "cu130" in wheel.name else "/whl"
        project = wheel.name.split("-")[0].replace("_", "-")
        pages[f"{folder}/{project}/"] = (200, {}, f'<a href="/files/{quote(wheel.name)}">wheel</a>'.encode())
        pages[f"/files/{quote(wheel.name)}"] = (200, {}, wheel.read_bytes())
    tag = builds.new_tag(containers)
    with answering(pages) as index:
        environment = builds.with_local_base({"FLASHINFER_INDEX": f"{index.url}/whl"})
        command = builds.printed_command(
            "--device", "cuda", "--flashinfer-kernels", "--tag", tag, env=environment
        )
        # The later layers would be the usual ones, installed again.
        succeeds(builds.run_docker(engine, [*command, "--target=packages"]))
    lock = containers.run(tag, ["cat", "/opt/vllm-images/lock/extras.txt"]).stdout
    listed = containers.run(tag, ["uv", "pip", "freeze"]).stdout
    for wheel in wheels:
        assert sha256(wheel) in lock
        assert "{}=={}".format(*wheel.name.split("-")[:2]).replace("_", "-") in listed
