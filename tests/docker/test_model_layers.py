"""A model through the real stages: from a folder, from the Hub, and from an image file's offline folder."""

import json
import shutil

import pytest

from support import builds, tiny_model
from support.command import fails, succeeds, vllm_images
from support.projects import write_image_file
from support.tiny_model import NAME
from vllm_tools.common.model import WEIGHT_LAYERS, lock
from vllm_tools.image.start import arguments, image_model

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

SHARD = tiny_model.LOADED[1]
LIST_OPTIONS = """
import json
from argparse import BooleanOptionalAction
from vllm.entrypoints.cli.serve import FlexibleArgumentParser, make_arg_parser
actions = make_arg_parser(FlexibleArgumentParser())._option_string_actions
longs = {flag[2:]: each for flag, each in actions.items() if flag.startswith("--")}
only_on = [name for name, each in longs.items() if each.nargs == 0 and not isinstance(each, BooleanOptionalAction)]
print(json.dumps([{name: each.nargs for name, each in longs.items()}, only_on]))
"""


@pytest.fixture
def model(tmp_path):
    return tiny_model.write_model(tmp_path / "my model")


def held(containers, image):
    listed = containers.run(image, ["sh", "-c", "cd /opt/model && sha256sum --quiet -c SHA256SUMS && ls"])
    return sorted(set(listed.stdout.split()) - {"SHA256SUMS"})


def test_the_launcher_reads_options_as_vllms_parser_does(image, containers):
    counts, only_on = json.loads(
        containers.run(image, ["python", "-c", LIST_OPTIONS]).stdout.splitlines()[-1]
    )
    assert [name for name in counts if list(arguments.parse([f"--{name}"])) != [name]] == [
        "device-memory-utilization"
    ]
    several = {name for name, count in counts.items() if count in ("+", "*")}
    assert {name for name in several if not arguments.SEVERAL_VALUES.fullmatch(name)} == set()
    switches = {name for name, count in counts.items() if count == 0}
    assert set(filter(arguments.SWITCH.fullmatch, counts)) <= switches
    assert set(only_on) <= set(image_model.ONLY_ON)


def test_the_same_weights_give_the_same_layers_on_another_machine(hosts, model, containers, tmp_path):
    first = builds.build(containers, "--model", model, env=hosts.environment)
    copy = shutil.copytree(model, tmp_path / "elsewhere", copy_function=shutil.copyfile)
    (copy / SHARD).chmod(0o600)
    (copy / "config.json").write_text((copy / "config.json").read_text() + "\n")
    second = builds.build(containers, "--model", copy, "--no-cache", env=hosts.environment)
    assert held(containers, second) == tiny_model.LOADED
    stock = builds.layers(containers.client, builds.build(containers, env=hosts.environment))
    old, new = (builds.layers(containers.client, image) for image in (first, second))
    assert len(old) <= len(stock) + WEIGHT_LAYERS + 1
    assert len(set(old) & set(new) - set(stock)) == 3
    paths = [
        containers.run(image, ["sh", "-c", "ls /opt/models/*/config.json"]).stdout
        for image in (first, second)
    ]
    assert [path.partition("-")[2] for path in paths] == ["my-model/config.json\n", "elsewhere/config.json\n"]
    assert paths[0].partition("-")[0] != paths[1].partition("-")[0]


def test_plain_docker_build_chooses_and_checks_a_folders_files(hosts, model, containers, engine):
    (model / "hf_token.txt").write_text("private")
    tag = builds.new_tag(containers)
    command = [*builds.printed_command("--tag", tag, env=hosts.environment), f"--build-context=model={model}"]
    assert "add --build-arg MODEL=NAME" in builds.run_docker(engine, command).stderr
    command.append("--build-arg=MODEL=mine")
    succeeds(builds.run_docker(engine, command))
    assert held(containers, tag) == tiny_model.LOADED
    said = builds.run_docker(engine, [*command, "--build-arg=MODEL_ARGS='--api-key hunter2'"]).stderr
    assert ("anyone who pulls" in said, "hunter2" in said) == (True, False)
    (model / SHARD).write_bytes(b"")
    assert f"{SHARD} is empty" in builds.run_docker(engine, command).stderr


def test_the_lock_holds_the_commit_until_an_upgrade_and_fetch_takes_it_offline(
    hosts, model, containers, tmp_path
):
    file = write_image_file(tmp_path / "team", sources="upstream", model={"name": NAME, "args": ["--seed=1"]})
    folder, tag = tmp_path / "offline", builds.new_tag(containers)

    with tiny_model.serve_hub(model) as hub:

        def run(*words):
            return vllm_images(*words, "--file", file, env=hosts.environment | hub.environment)

        def locked():
            return lock.read_lock(file.with_suffix(".lock") / "model").commit

        succeeds(run("lock"))
        (model / "generation_config.json").write_text("{}")
        moved = hub.publish(model)
        succeeds(run("lock"))
        succeeds(run("lock", "--check"))
        assert locked() == hub.commit
        status, headers, content = hub[path := f"/{NAME}/resolve/{hub.commit}/{SHARD}"]
        hub[path] = status, headers, content[::-1]
        assert f"{SHARD} of {NAME} does not have the locked hash" in fails(run("fetch", folder))
        hub[path] = status, headers, content
        succeeds(run("fetch", folder))
        hub.asked.clear()
        offline = ["build", "--offline", folder, "--tag", tag]
        (folder / "model" / SHARD).write_bytes(content[::-1])
        assert f"{SHARD} is missing, or does not have the locked hash" in fails(run(*offline))
        succeeds(run("fetch", folder))
        assert {path.rpartition("/")[2] for path in hub.asked if NAME in path} == {"config.json", SHARD}
        hub.asked.clear()
        succeeds(run(*offline))
        assert (held(containers, tag), hub.asked) == (tiny_model.FROM_HUB, [])
        assert f"{hub.commit[:12]} -> {moved[:12]}" in succeeds(run("lock", "--upgrade"))
        assert f"the model {NAME}." in fails(run(*offline))


def test_plain_docker_build_downloads_from_the_hub(same_choices, model, containers, engine):
    tag = builds.new_tag(containers)
    with tiny_model.serve_hub(model) as hub:
        command = builds.printed_command(*same_choices, "--tag", tag, env=builds.with_local_base({}))
        command += [f"--build-arg=MODEL={NAME}@main", f"--build-arg=HF_ENDPOINT={hub.server.url}"]
        succeeds(builds.run_docker(engine, command))
    assert held(containers, tag) == tiny_model.FROM_HUB
