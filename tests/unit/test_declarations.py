"""The Dockerfiles, the bake file, the planner and the command agree with vllm_tools.spec."""

import json
import re

import pytest
from packaging.version import Version
from typer.main import get_command

from support.dockerfiles import assigned, global_arguments, instructions, stages
from vllm_images import cli
from vllm_images.build import recipe, request
from vllm_images.network import Network
from vllm_images.paths import CONTEXT
from vllm_tools.plan.choices import choose
from vllm_tools.plan.steps import TOOLS, imported_files
from vllm_tools.spec import options
from vllm_tools.spec.devices import DEVICES, IMAGE_TARGETS, RELEASE, RELEASE_WITHOUT_TRITON_CPU, VARIANTS
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.gpus import CUDA
from vllm_tools.spec.options import options_of, settle
from vllm_tools.spec.platform import MACHINES
from vllm_tools.spec.requirements import read_lock
from vllm_tools.spec.version import VERSION

devices = pytest.mark.parametrize("device", DEVICES)
# Arguments that only steer the Dockerfile itself.
INTERNAL = {"BUILDARCH", "NOT_COMPILED", "NOT_ROOT", "NOT_X86", "TARGETARCH", "USER_HOME"}
DOWNLOADS = ("/step/download", "/step/model", "/step/adapters", "/step/apt.sh")


@devices
def test_the_dockerfile_has_exactly_the_declared_arguments_and_contexts(device):
    found = assigned("ARG", instructions(device)).keys()
    assert found - INTERNAL == {option.argument for option in options_of(device)} - {""}
    assert {option.context for option in options_of(device)} - {""} <= stages(device).keys()


@pytest.mark.parametrize(
    ("variant", "arch"),
    [(each, arch) for each in VARIANTS for arch, machine in MACHINES.items() if machine in each.arches],
)
def test_the_dockerfile_has_the_declared_defaults(variant, arch):
    given = {"SOURCES": variant.sources, "TARGETARCH": arch}
    in_stage = assigned("ARG", stages(variant.device)["runtime"])
    defaults = {name: value for name, value in in_stage.items() if value}
    defaults |= global_arguments(variant.device, given)
    settled = settle(variant.device, arch, given)
    assert {name: defaults[name] for name in defaults.keys() - INTERNAL}.items() <= settled.items()
    assert all(
        option.argument in defaults for option in options_of(variant.device) if option.label and option.values
    )


@devices
def test_the_plan_sees_every_argument_that_has_set_values(device):
    checked = {option.argument for option in options_of(device) if option.values}
    assert checked <= assigned("ARG", stages(device)["plan"]).keys()


@devices
@pytest.mark.parametrize("target", IMAGE_TARGETS)
def test_each_target_has_the_declared_labels_and_ends_with_the_gate(device, target):
    runtime, stage = stages(device)["runtime"], stages(device)[target]
    fixed = {"device": device, "target": target, "sources": "pypi", "version": VERSION}
    labels = {f"vllm-images.{name}": value for name, value in fixed.items()}
    labels |= {option.label: f"${option.argument}" for option in options_of(device) if option.label}
    assert assigned("LABEL", [*runtime, *stage]) == labels
    assert (
        stage[-1]
        == f'RUN --network=none vllm-gate --device {device} --target {target} --vllm "$VLLM_VERSION"'
    )


def test_cuda_version_is_that_of_every_lock():
    version = assigned("ENV", stages("cuda")["runtime"])["CUDA_VERSION"]
    locks = CONTEXT.glob("requirements/*/cuda/runtime.txt")
    assert {Version(read_lock(lock, "x86_64")["cuda-toolkit"].version) for lock in locks} == {
        Version(version)
    }
    assert Version(version).release[:2] == CUDA


@devices
def test_only_downloads_have_a_network_or_a_secret(device):
    for line in (line for line in instructions(device) if line.startswith("RUN ")):
        is_download = any(word in DOWNLOADS for word in line.split())
        assert ("--network=none" not in line, "type=secret" in line) == (is_download, is_download), line


def test_each_step_is_one_module_of_its_name():
    text = "\n".join(line for device in DEVICES for line in instructions(device) if line.startswith("RUN "))
    modules = {path.stem for path in (CONTEXT / "tools/vllm_tools/steps").glob("[!_]*.py")}
    assert set(re.findall(r" /step/(\w+)(?!\S)", text)) == modules


@devices
def test_every_declared_layer_is_installed(device):
    assert DEVICES[device].layers.keys() <= set(
        re.findall(r"install ([\w-]+)", " ".join(instructions(device)))
    )


def test_the_stages_that_no_device_shapes_are_the_same_in_both_files():
    cpu, cuda = stages("cpu"), stages("cuda")
    different = {name for name in cpu.keys() & cuda.keys() if cpu[name] != cuda[name]}
    assert different == {
        *("plan", "vllm-test-deps", "dependencies", "compiler", "compile"),
        *("packages", "runtime", *IMAGE_TARGETS),
    }


@pytest.mark.parametrize("step", ["environment", "install"])
def test_no_message_is_part_of_a_package_layer(step):
    sources = [path for path in imported_files(step) if path.name != "errors.py"]
    assert [path.name for path in sources if "ToolError" in path.read_text()] == []


@pytest.mark.parametrize("step", ["download", "environment", "install", "cuda_home", "patch", "pack"])
def test_an_edit_of_the_launcher_or_its_advice_rebuilds_no_package_layer(step):
    files = [path.relative_to(TOOLS / "vllm_tools").as_posix() for path in imported_files(step)]
    assert [name for name in files if name.startswith(("image/", "spec/advice", "common/tasks"))] == []


def test_the_bake_file_offers_the_locked_releases_and_arguments():
    text = (CONTEXT / "docker-bake.hcl").read_text()
    releases = json.loads(re.search(r'variable "RELEASES" { default = (.*) }', text)[1])
    assert releases[0] == RELEASE
    assert sorted(releases) == sorted(
        path.parent.name for path in CONTEXT.glob("requirements/*/release.json")
    )
    assert f'release = "{RELEASE_WITHOUT_TRITON_CPU}", sources = "pypi"' in text
    assert set(re.findall(r"^    ([A-Z_]+) += ", text, re.MULTILINE)) <= {
        each.argument for each in options.OPTIONS
    }


def test_the_command_has_every_declared_flag():
    offered = {flag for parameter in get_command(cli.app).commands["build"].params for flag in parameter.opts}
    assert {option.flag.partition(" ")[0] for option in options.OPTIONS} - {""} <= offered


def test_an_unknown_device_is_refused(tmp_path):
    with pytest.raises(ToolError, match="unknown device 'rocm'"):
        choose({"DEVICE": "rocm", "TARGETARCH": "amd64"}, CONTEXT / "requirements", tmp_path)
    with pytest.raises(ToolError, match="unknown device 'rocm'"):
        recipe.make_recipe(request.Request(device="rocm"), Network(), "x86_64")
