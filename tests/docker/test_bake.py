"""docker-bake.hcl against the locks and the Dockerfiles, and the example workflow against actionlint."""

import json
import subprocess

import pytest
import yaml

from released import interface
from support.fetched import from_conda_forge
from vllm_images.build.request import dockerfile, dockerfile_default
from vllm_images.paths import CONTEXT
from vllm_tools.spec.devices import IMAGE_TARGETS

# None of this depends on the device, so once is enough.
pytestmark = pytest.mark.cpu

WORKFLOW = CONTEXT / "examples/github-workflow.yml"
VARIABLES = interface.bake_variables(CONTEXT)


@pytest.fixture(scope="module")
def bake(engine):
    def targets(*names, **variables):
        environment = {name: value for name, value in engine.env.items() if name not in VARIABLES} | variables
        command = engine.command("buildx", "bake", "--print", *names)
        done = subprocess.run(command, cwd=CONTEXT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return list(json.loads(done.stdout)["target"].values())

    return targets


def row(target):
    device, arguments = target["dockerfile"].rpartition(".")[2], target["args"]
    return arguments["RELEASE"], f"cpu-{arguments['SOURCES']}" if device == "cpu" else device


def test_the_matrix_is_every_lock_that_builds_without_a_wheelhouse(bake):
    wanted = []
    for lock in CONTEXT.glob("requirements/*/*/runtime.txt"):
        release = json.loads((lock.parents[1] / "release.json").read_text())
        if not (lock.parent.name == "cpu-pypi" and release["triton_cpu"]["required"]):
            wanted += [(release["release"], lock.parent.name, stage) for stage in IMAGE_TARGETS]
    targets = bake("all")
    assert sorted((*row(target), target["target"]) for target in targets) == sorted(wanted)
    tags = [tag for target in targets for tag in target["tags"]]
    assert len(tags) == len(set(tags))


def test_the_default_group_has_the_releases_and_tags_of_the_command(bake):
    releases = {
        "cpu": dockerfile_default("cpu", "RELEASE", "upstream"),
        "cuda": dockerfile_default("cuda", "RELEASE"),
    }
    assert sorted(target["tags"] for target in bake()) == sorted(
        [f"{stage}:{release}-{device}", f"{stage}:{device}"]
        for stage in IMAGE_TARGETS
        for device, release in releases.items()
    )
    for target in bake():
        assert set(target["args"]) <= {"RELEASE", "SOURCES"}
        assert target["output"] == ["type=docker"]
        assert not {"cache-from", "cache-to", "secret"} & set(target)


def test_every_argument_is_one_that_a_dockerfile_takes(bake):
    arguments = [name for name, default in VARIABLES.items() if default is None]
    declared = set(interface.dockerfile(dockerfile("cpu")))
    assert "PYPI_INDEX" in arguments
    for target in bake("cpu", **dict.fromkeys(arguments, "given")):
        assert {name for name, value in target["args"].items() if value == "given"} == {*arguments} - {"GPU"}
        assert {f"ARG {name}" for name in target["args"]} <= declared
    assert {target["args"]["GPU"] for target in bake("cuda", GPU="none")} == {"none"}


def test_publishing_gives_each_image_its_own_cache_and_compiles_for_x86_only(bake, tmp_path):
    (ca := tmp_path / "my, own.pem").touch()
    both = ["linux/amd64", "linux/arm64"]
    variables = {"REGISTRY": "example.com/team", "CACHE": "example.com/cache", "CA_FILE": str(ca)}
    targets = bake("all", PLATFORMS=",".join(both), **variables)
    assert len({target["cache-to"][0] for target in targets}) == len(targets)
    for target in targets:
        assert all(tag.startswith("example.com/team/vllm-") for tag in target["tags"])
        assert "push=true,compression=zstd" in target["output"][0]
        assert target["cache-to"][0].startswith(f"{target['cache-from'][0]},mode=max")
        assert target["secret"] == [f'id=ca,"src={ca}"']
        assert target["platforms"] == (both[:1] if row(target)[1] == "cpu-pypi" else both)


@pytest.fixture(scope="module")
def actionlint():
    program = from_conda_forge("actionlint=1.7")
    return lambda text: subprocess.run([program, "-"], input=text, capture_output=True, text=True)


@pytest.mark.parametrize("workflow", [WORKFLOW, *sorted(CONTEXT.glob("examples/team/.github/workflows/*"))])
def test_actionlint_passes_the_workflow_and_not_a_misspelt_one(actionlint, workflow):
    done = actionlint(workflow.read_text())
    assert done.returncode == 0, done.stdout + done.stderr
    done = actionlint(workflow.read_text().replace("github.token", "github.tokn"))
    assert done.returncode == 1
    assert "tokn" in done.stdout


def test_make_has_the_workflows_target():
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["cpu"]["steps"]
    (command,) = (step["run"] for step in steps if step.get("run", "").startswith("make "))
    assert command in interface.make_targets(CONTEXT)
