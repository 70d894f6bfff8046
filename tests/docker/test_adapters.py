"""LoRA adapters through the real stages, and on a real server with no network."""

import json
import os
import shutil

import pytest

from support import builds, manifests, tiny_model
from support.command import fails, succeeds, vllm_images
from support.layers import layers
from support.probed_server import Server
from support.projects import write_image_file
from support.tiny_model import V_PROJ, write_lora
from vllm_images.report import attestations
from vllm_tools.common.model import adapters

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

LEGAL = "acme/legal-lora"
LIST = "for each in /opt/adapters/*/; do cd $each && sha256sum --quiet -c SHA256SUMS && echo *; done"
FILES = "SHA256SUMS adapter_config.json adapter_model.safetensors"


@pytest.fixture
def model(tmp_path):
    return tiny_model.write_model(tmp_path / "tiny")


def held(containers, image):
    record, _, files = containers.run(
        image, ["sh", "-c", f"cat {adapters.RECORD}; echo ---; {LIST}"]
    ).stdout.partition("---\n")
    found = adapters.parse_record(record)
    assert files.splitlines() == [FILES] * len(found)
    return {name: adapter.source for name, adapter in found.items()}


def test_a_changed_adapter_changes_one_layer_and_a_misfit_fails_the_build(
    hosts, model, containers, engine, tmp_path
):
    (write_lora(support := tmp_path / "my run") / "optimizer.pt").write_text("private")
    options = [
        "--model",
        model,
        "--adapter",
        f"support={support}",
        "--adapter",
        f"same={write_lora(tmp_path / 'same')}",
    ]
    first = builds.build(containers, *options, env=hosts.environment)
    assert held(containers, first) == {"same": "", "support": ""}
    write_lora(support, r=4)
    second = builds.build(containers, *options, env=hosts.environment)
    old, new = layers(engine, first), layers(engine, second)
    assert old[:-2] == new[:-2]
    assert (old[-2].digest != new[-2].digest, new[-2].size < 20_000, new[-1].size) == (True, True, 0)
    changes = json.loads(vllm_images("diff", "--json", first, second).stdout)["models"]
    assert [change["name"] for change in changes] == ["adapters/support"]

    write_lora(support, {V_PROJ: (128, 64)})
    said = fails(vllm_images("build", "--tag", builds.new_tag(containers), *options, env=hosts.environment))
    assert f"the adapter support: it does not fit the model. It is for a {V_PROJ} of shape (128, 64)" in said

    # The same adapters give the same layer on top of other layers, so a push skips it.
    os.utime(write_lora(support) / "adapter_config.json", (1, 1))
    other = builds.build(containers, *options, "--", "--seed=1", env=hosts.environment)
    assert layers(engine, other)[-2].digest == old[-2].digest


def test_plain_docker_build_takes_adapters_from_a_context(hosts, model, containers, engine, tmp_path):
    (write_lora(tmp_path / "all/support") / "optimizer.pt").write_text("private")
    tag = builds.new_tag(containers)
    command = builds.printed_command("--tag", tag, env=hosts.environment)
    command += [
        "--build-arg=MODEL=tiny",
        f"--build-context=model={model}",
        f"--build-context=adapters={tmp_path}/all",
    ]
    assert "has no folder legal" in builds.run_docker(engine, [*command, "--build-arg=ADAPTERS=legal"]).stderr
    succeeds(builds.run_docker(engine, [*command, "--build-arg=ADAPTERS=support"]))
    assert held(containers, tag) == {"support": ""}
    made = attestations(engine, tag)
    components = made["cyclonedx"]["components"]
    assert {each["name"] for each in components if each["type"] == "machine-learning-model"} == {
        "tiny",
        "support",
    }
    inputs = made["slsaprovenance1"]["buildDefinition"]["resolvedDependencies"]
    assert {"model", "adapters/support"} <= {each["name"] for each in inputs}


def test_a_hub_adapter_is_locked_and_fetch_takes_it_offline(hosts, model, containers, tmp_path):
    table = f'[model]\nname = "../tiny"\n[model.adapters]\nlegal = "{LEGAL}"\nsupport = "../support"\n'
    file = write_image_file(tmp_path / "team", sources="upstream")
    file.write_text(file.read_text() + table)
    write_lora(tmp_path / "support")
    folder, tag = tmp_path / "offline", builds.new_tag(containers)
    with tiny_model.serve_hub(write_lora(tmp_path / "legal", r=4), LEGAL) as hub:

        def run(*words):
            return vllm_images(*words, "--file", file, env=hosts.environment | hub.environment)

        succeeds(run("lock"))
        succeeds(run("lock", "--check"))
        hub.publish(write_lora(tmp_path / "legal", r=2))
        succeeds(run("fetch", folder))
        hub.asked.clear()
        offline = ["build", "--offline", folder, "--tag", tag]
        succeeds(run(*offline))
        assert (held(containers, tag), hub.asked) == ({"legal": f"{LEGAL}@{hub.commit}", "support": ""}, [])
        shutil.copy(tmp_path / "legal/adapter_model.safetensors", folder / "adapters/legal")
        assert "the adapter legal: its adapter_model.safetensors is missing, or does not" in fails(
            run(*offline)
        )
        shutil.rmtree(folder / "adapters")
        assert f"was not fetched for the adapter {LEGAL}." in fails(run(*offline))


def test_each_name_gives_its_own_answer_with_no_network(same_choices, model, containers, tmp_path):
    """The second adapter needs a higher rank than vLLM's default, and in later releases a switch."""
    write_lora(tmp_path / "support")
    with tiny_model.serve_hub(write_lora(tmp_path / "legal", {"lm_head": (258, 128)}, r=24), LEGAL) as hub:
        options = ["--model", model, f"--adapter=support={tmp_path}/support", f"--adapter=legal={LEGAL}"]
        options += [
            "--tag",
            image := builds.new_tag(containers),
            "--",
            *tiny_model.ARGUMENTS,
            "--enforce-eager",
        ]
        said = succeeds(vllm_images("build", *same_choices, *options, env=hub.environment))
    assert "vLLM could not be asked" not in said
    volume = {"VLLM_IMAGES_VOLUME": containers.volume()}
    said = succeeds(vllm_images("warm", image, "--tag", builds.new_tag(containers), env=volume))
    assert "long, adapters, batched." in said
    restricted = manifests.restrictions("cpu", containers.volume())
    server = Server(containers.start(image, [], **restricted)).wait_until_ready()
    names = [each["id"] for each in server.ask("/v1/models")["data"]]
    assert sorted(names) == ["legal", "support", "tiny"]
    assert len({json.dumps(server.answers(model=name)[0]["logprobs"]) for name in names}) == 3
