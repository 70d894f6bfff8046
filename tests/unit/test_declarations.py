"""The Dockerfiles, the bake file, the planner and the command agree with vllm_tools.spec."""

import re

import pytest
from typer.main import get_command

from support import dockerfiles
from vllm_images import cli, flags
from vllm_images.build import recipe, request
from vllm_images.network import Network
from vllm_images.paths import CONTEXT
from vllm_tools.errors import ToolError
from vllm_tools.plan.choices import choose
from vllm_tools.plan.steps import DEVICE_STEPS, INSTALL, SHARED_STEPS, imported_files
from vllm_tools.spec import options
from vllm_tools.spec.devices import DEVICES, IMAGE_TARGETS, RELEASE, VARIANTS
from vllm_tools.spec.options import Option, options_of, settle
from vllm_tools.spec.platform import MACHINES

devices = pytest.mark.parametrize("device", DEVICES)
# Arguments that only steer the Dockerfile itself.
INTERNAL = {"BUILDARCH", "DEVICE", "HOME_UNLESS_ROOT", "PYTHONPATH", "TARGETARCH"}


def declared_in(lines):
    return {word.partition("=")[0] for line in lines if line.startswith("ARG ") for word in line.split()[1:]}


@devices
def test_the_dockerfile_has_exactly_the_declared_arguments_and_contexts(device):
    found = {name for name in declared_in(dockerfiles.instructions(device)) if not name.startswith("NOT_")}
    assert found - INTERNAL == {option.argument for option in options_of(device)} - {""}
    assert {option.context for option in options_of(device)} - {""} <= dockerfiles.stages(device).keys()


@pytest.mark.parametrize("arch", MACHINES)
@pytest.mark.parametrize("more", [{}, {"RELEASE": "1.2.3", "KERNELS": "compiled"}])
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.name)
def test_the_dockerfile_has_the_declared_defaults(variant, more, arch):
    given = {"SOURCES": variant.sources, "TARGETARCH": arch} | more
    values = dockerfiles.global_arguments(variant.device, given)
    settled = settle(variant.device, arch, given)
    assert {name: values.get(name, "") for name in settled} == settled


@devices
def test_the_plan_sees_every_argument_that_has_set_values(device):
    checked = {option.argument for option in options_of(device) if option.values}
    assert checked <= declared_in(dockerfiles.stages(device)["plan"])


@devices
@pytest.mark.parametrize("target", IMAGE_TARGETS)
def test_each_target_has_the_declared_labels_and_ends_with_the_gate(device, target):
    stage = dockerfiles.stages(device)[target]
    labels = dict(word.split("=") for line in stage if line.startswith("LABEL ") for word in line.split()[1:])
    fixed = {"vllm-images.device": device, "vllm-images.target": target, "vllm-images.sources": "pypi"}
    labelled = [option for option in options_of(device) if option.label]
    assert labels == fixed | {option.label: f"${option.argument}" for option in labelled}
    assert {option.argument for option in labelled} <= declared_in(stage)
    assert stage[-1] == f'RUN vllm-gate --device {device} --target {target} --vllm "$VLLM_VERSION"'


@devices
def test_the_dockerfile_runs_exactly_the_planned_steps(device):
    steps = SHARED_STEPS | {name: DEVICE_STEPS[name] for name in DEVICES[device].steps}
    steps |= dict.fromkeys([*DEVICES[device].layers, "wheelhouse", "extras", "test", "dev"], INSTALL)
    text = "\n".join(dockerfiles.instructions(device))
    run = dict(re.findall(r"source=/plan/([\w-]+),target=/step /step/(\S+)", text))
    assert run.keys() == steps.keys()
    for name, program in run.items():
        assert program in (steps[name].program, *(file.rpartition("/")[2] for file in steps[name].files))


def test_shared_sections_are_byte_identical():
    def shared(device):
        sections = re.split(r"^(?=# ---- )", request.dockerfile(device).read_text(), flags=re.MULTILINE)
        return [section for section in sections if section.partition("\n")[0].endswith("(shared)")]

    first, *others = map(shared, DEVICES)
    assert len(first) > 5
    for other in others:
        assert other == first


@devices
@pytest.mark.parametrize("wrong", ["auto", "true", "yesterday", "not/a-stage", ""])
def test_no_value_makes_a_stage_an_image_to_pull(device, wrong):
    stages = dockerfiles.stages(device)
    for name in ("TARGETARCH", *(option.argument for option in options_of(device))):
        values = dockerfiles.global_arguments(device, {"TARGETARCH": "amd64", name: wrong})
        parents = {
            dockerfiles.expand(body[0].split()[1], values) for key, body in stages.items() if key != "base"
        }
        assert parents <= {"scratch", *stages}, name


def test_an_install_step_holds_nothing_that_changes_often():
    folders = {path.parent.name for path in imported_files(f"vllm_tools.{INSTALL.module}")}
    assert folders == {"vllm_tools", "build"}


def test_the_bake_file_offers_the_declared_variants_and_arguments():
    text = (CONTEXT / "docker-bake.hcl").read_text()
    rows = re.findall(r'device = "(\w+)", release = "([\d.]+)", sources = "?(\w+)"?, latest = (\w+)', text)
    offered = {(device, release, sources.replace("null", "pypi")) for device, release, sources, _ in rows}
    assert {(variant.device, variant.release, variant.sources) for variant in VARIANTS} <= offered
    assert {(row[0], row[1]) for row in rows if row[3] == "true"} == {(name, RELEASE) for name in DEVICES}
    assert set(re.findall(r"^    ([A-Z_]+) += ", text, re.MULTILINE)) <= {
        each.argument for each in options.OPTIONS
    }


def test_the_command_has_every_declared_flag():
    offered = {flag for parameter in get_command(cli.app).commands["build"].params for flag in parameter.opts}
    assert {option.flag.partition(" ")[0] for option in options.OPTIONS} - {""} <= offered


def test_a_new_plain_option_needs_only_its_declaration(monkeypatch):
    new = (*options.OPTIONS, Option("GREETING", flag="--greeting TEXT", default="hello", plain=True))
    for module in (options, flags, request):
        monkeypatch.setattr(module, "OPTIONS", new)
    app = cli.typer.Typer(add_completion=False)
    made = []

    @app.command()
    @flags.with_plain_options
    def command(**more):
        made.append(recipe.make_recipe(request.Request(device="cuda", more=more), Network(), "x86_64"))

    app(["--greeting", "hi"], standalone_mode=False)
    assert made[0].arguments["GREETING"] == made[0].choices.arguments["GREETING"] == "hi"


def test_an_unknown_device_is_refused(tmp_path):
    with pytest.raises(ToolError, match="unknown device 'rocm'"):
        choose({"DEVICE": "rocm", "TARGETARCH": "amd64"}, CONTEXT / "requirements", tmp_path)
    with pytest.raises(ToolError, match="unknown device 'rocm'"):
        recipe.make_recipe(request.Request(device="rocm"), Network(), "x86_64")
