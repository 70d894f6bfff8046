"""An image with a model from a Hub on loopback, warmed, and served as a restricted pod with no network."""

import io
import json
import os
import random
import shlex
import subprocess
import tarfile
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

import pytest

from support import builds, manifests, manual, serving, tiny_model
from support.command import command_line, fails, succeeds, vllm_images
from support.containers import free_port
from support.launcher import SITE
from support.probed_server import Server
from support.tiny_model import NAME
from vllm_images.warm import LABEL
from vllm_images.warm import warm as warm_image
from vllm_tools.image.start.warm import STORE, requests

pytestmark = pytest.mark.cpu
slow = pytest.mark.slow

TOKEN = "hf_AVerySecretToken"
PROXY_PASSWORD = "AVerySecretPassword"
# A plugin that replaces an op, which leaves every file that vLLM traced as it was.
PLUGIN = {
    "halved.py": """
def register():
    from vllm.model_executor.layers.activation import SiluAndMul

    SiluAndMul.forward = lambda self, x: x[..., : x.shape[-1] // 2] * 50
""",
    "halved-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: halved\nVersion: 1.0\n",
    "halved-1.0.dist-info/entry_points.txt": "[vllm.general_plugins]\nhalved = halved:register\n",
}
FIND_LIBRARIES = [
    "find",
    "/cache",
    "/tmp",
    "(",
    "-name",
    "*.so",
    "-o",
    "-name",
    "*.gch",
    ")",
    "-printf",
    "%f\n",
]
# Notes each time that the compiler is given a file.
NOTING_COMPILER = """#!/bin/sh
case "$*" in *.cpp*|*.hpp*) echo "$*" >> /tmp/compiled;; esac
PATH=/usr/bin exec g++ "$@"
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with tiny_model.serve_hub(tiny_model.write_model(tmp_path_factory.mktemp("model"))) as served:
        yield served


@pytest.fixture(scope="module")
def with_model(hub, same_choices, module_containers):
    options = [*same_choices, "--model", NAME, "--", *tiny_model.ARGUMENTS]
    return builds.build(module_containers, *options, env=hub.environment | {"HF_TOKEN": TOKEN})


@pytest.fixture(scope="module")
def warmed(with_model, module_containers, engine, tmp_path_factory):
    """By a Docker client that gives each of its containers a proxy with a password."""
    tag, client = builds.new_tag(module_containers), tmp_path_factory.mktemp("client")
    proxies = {"default": {"httpsProxy": f"http://me:{PROXY_PASSWORD}@127.0.0.1:9"}}
    plugins = Path(engine.env.get("DOCKER_CONFIG") or Path.home() / ".docker", "cli-plugins")
    (client / "config.json").write_text(
        json.dumps({"proxies": proxies, "cliPluginsExtraDirs": [str(plugins)]})
    )
    proxied = replace(engine, env=engine.env | {"DOCKER_CONFIG": str(client)})
    assert PROXY_PASSWORD in proxied.run("run", "--rm", "--network=none", with_model, "env").stdout
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as said:
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setenv("VLLM_IMAGES_VOLUME", module_containers.volume())
        warm_image(proxied, with_model, tag)
    assert "greedy, sampled, seeded, log-probabilities, structured, chat, long, batched." in said.getvalue()
    assert "Its answers are the same.\nIt compiled nothing." in said.getvalue()
    assert "Application startup complete" not in said.getvalue()
    return tag


@pytest.fixture
def start(containers, tmp_path):
    (tmp_path / "g++").write_text(NOTING_COMPILER)
    (tmp_path / "g++").chmod(0o755)

    def started(image, *arguments, cache=None, volumes=(), user=None, **options):
        options = manifests.restrictions("cpu", cache or containers.volume()) | options
        options["volumes"] |= {
            str(tmp_path / "g++"): {"bind": "/usr/local/bin/g++", "mode": "ro"},
            **dict(volumes),
        }
        options["user"] = user or f"{random.randrange(20_000, 60_000)}:0"
        return Server(containers.start(image, list(arguments), **options))

    return started


def compiled(server):
    return server.container.exec_run(["sh", "-c", "cat /tmp/compiled 2>/dev/null"]).output.decode()


def stored(containers, image):
    container = containers.start(image, ["true"])
    with tarfile.open(fileobj=io.BytesIO(b"".join(container.get_archive(STORE)[0]))) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


def test_only_the_files_that_vllm_loads_are_taken_and_each_shard_has_a_layer(
    with_model, hub, containers, engine
):
    listed = containers.run(
        with_model, ["sh", "-c", "cd /opt/model && sha256sum --quiet -c SHA256SUMS && ls"]
    )
    assert sorted(listed.stdout.split()) == sorted(["SHA256SUMS", *tiny_model.FROM_HUB]), listed.output
    assert not [path for path in hub.asked if "onnx" in path or "pytorch_model" in path]
    history = engine.run(
        "history", "--no-trunc", "--human=false", "--format={{.Size}} {{.CreatedBy}}", with_model
    )
    sizes = [int(line.split()[0]) for line in history.stdout.splitlines() if " COPY /out/" in line]
    assert sum(200_000 < size < 800_000 for size in sizes) == 3
    assert engine.inspect_image(with_model)["Config"]["Labels"]["vllm-images.model"] == f"{NAME}@{hub.commit}"


def test_the_token_is_used_and_no_token_or_request_is_stored(hub, warmed, containers, engine):
    logins = {login for path, login in zip(hub.asked, hub.server.logins, strict=True) if NAME in path}
    assert logins == {f"Bearer {TOKEN}"}
    recorded = engine.run("history", "--no-trunc", warmed).stdout + str(engine.inspect_image(warmed))
    files = stored(containers, warmed)
    assert any(name.endswith(".so") for name in files)
    for text in (TOKEN, PROXY_PASSWORD, requests.TEXT):
        assert text not in recorded
        assert [name for name, data in files.items() if text.encode() in data] == []
    assert containers.run(warmed, ["grep", "-rl", TOKEN, "/opt/model", "/home", "/tmp"]).code == 1


def test_warming_adds_one_layer_and_changes_only_fast_start(with_model, warmed, engine):
    before, after = map(engine.inspect_image, (with_model, warmed))
    assert after["RootFS"]["Layers"][:-1] == before["RootFS"]["Layers"]
    assert after["Config"]["Env"].pop() == "FAST_START=1"
    assert after["Config"]["Labels"].pop(LABEL)
    assert after["Config"] == before["Config"]
    old, new = (
        engine.run("history", "--no-trunc", "--format={{.CreatedBy}}", each).stdout.splitlines()
        for each in (with_model, warmed)
    )
    assert new == ["ENV FAST_START=1", f"COPY layer/ {STORE}/ # buildkit", *old]


def test_it_serves_under_the_hub_name_and_compiles_nothing(warmed, start):
    server = start(warmed, "--served-model-name", NAME, "second").wait_until_ready()
    models = server.ask("/v1/models")["data"]
    assert [(each["id"], each["max_model_len"]) for each in models] == [(NAME, 256), ("second", 256)]
    assert server.answers(model=NAME)
    server.ask("/v1/completions", {"prompt": ["a", "bb", "ccc"], "logprobs": 2, "max_tokens": 3})
    assert compiled(server) == ""
    assert "vllm-images: note" not in server.log
    assert serving.stop(server.container) == 0


@slow
def test_it_answers_as_the_unwarmed_image_also_from_a_shared_cache(with_model, warmed, start, containers):
    cache = containers.volume()
    plain = start(with_model, cache=cache).wait_until_ready()
    assert [each["id"] for each in plain.ask("/v1/models")["data"]] == [NAME]
    expected = plain.answers()
    assert ".cpp" in compiled(plain)
    for server in [start(warmed, cache=cache) for _ in range(2)]:
        assert server.wait_until_ready().answers() == expected
        assert compiled(server) == ""


@slow
@pytest.mark.parametrize("variables", [{}, {"VLLM_CACHE_ROOT": "/cache/mine"}], ids=["ours", "the user's"])
def test_a_plugin_on_top_is_not_hidden_by_the_store_or_the_volume(warmed, start, containers, variables):
    cache, changed = containers.volume(), containers.derive(warmed, f"COPY --chmod=755 . {SITE}/", PLUGIN)

    def answer(image, *arguments):
        server = start(
            image, *arguments, cache=cache, user="2000:0", environment=variables
        ).wait_until_ready()
        request = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        text = server.ask("/v1/completions", request)["choices"][0]["text"]
        serving.stop(server.container)
        assert server.log.count("the code has changed since this image was warmed") == (image == changed)
        return text

    assert answer(warmed) != answer(changed) == answer(changed, "--enforce-eager")


@slow
def test_the_kubernetes_guides_steps_give_a_pod_that_compiles_nothing(with_model, start, containers):
    (container,) = manifests.pod("cpu.yaml")["containers"]
    arguments = container["args"][1:]
    variables = {each["name"]: each["value"] for each in container["env"] if "value" in each}
    passed = {name: value for name, value in variables.items() if name.startswith("VLLM_")}
    tag = builds.new_tag(containers)
    passed["VLLM_IMAGES_VOLUME"] = containers.volume()
    succeeds(vllm_images("warm", with_model, "--tag", tag, "--", *arguments, env=passed))
    server = start(tag, NAME, *arguments, environment=variables).wait_until_ready()
    assert server.answers(model=NAME)
    assert (compiled(server), "warmed with other settings" in server.log) == ("", False)


@slow
def test_other_arguments_win_and_are_named_and_a_second_warming_adds_them(warmed, start, containers):
    other = "--max-model-len=128"
    server = start(warmed, other).wait_until_ready()
    assert "warmed with other settings (--max-model-len)" in server.log
    assert server.ask("/v1/models")["data"][0]["max_model_len"] == 128
    assert compiled(server)
    again = builds.new_tag(containers)
    succeeds(
        vllm_images(
            "warm", warmed, "--tag", again, "--", other, env={"VLLM_IMAGES_VOLUME": containers.volume()}
        )
    )
    for arguments in ([], [other]):
        server = start(again, *arguments).wait_until_ready()
        assert (compiled(server), "vllm-images: note" in server.log) == ("", False)


@slow
def test_another_cpu_gets_none_of_the_code(warmed, start, tmp_path):
    with open("/proc/cpuinfo") as real:
        (tmp_path / "cpuinfo").write_text(real.read().replace(" sse2 ", " sse2 avx9000 "))
    volumes = {str(tmp_path / "cpuinfo"): {"bind": "/proc/cpuinfo", "mode": "ro"}}
    server = start(warmed, "--enforce-eager", volumes=volumes).wait_until_ready()
    assert "so vLLM compiles as usual. Run `vllm-images warm` on such a machine" in server.log
    assert server.container.exec_run(FIND_LIBRARIES).output == b""


@slow
def test_a_patch_leaves_the_weights_layers_alone(image, with_model, hub, same_choices, containers, tmp_path):
    (patch := tmp_path / "new.patch").write_text(
        "--- /dev/null\n+++ b/vllm/stamp.py\n@@ -0,0 +1 @@\n+STAMP = 1\n"
    )
    patched = builds.build(containers, *same_choices, "--patch", patch, "--model", NAME, env=hub.environment)
    stock, old, new = (builds.layers(containers.client, each) for each in (image, with_model, patched))
    first = next(number for number, layer in enumerate(old) if layer != stock[number])
    assert old[: first + 4] == new[: first + 4]  # Three shards, and the small files.
    assert old != new


def test_an_image_with_no_model_needs_one_named(image, containers):
    assert "-- MODEL" in fails(vllm_images("warm", image, "--tag", builds.new_tag(containers)))


@slow
def test_a_model_can_be_named_and_a_server_that_fails_gives_no_image(image, containers, engine, tmp_path):
    tag, model = builds.new_tag(containers), tiny_model.write_model(tmp_path / "model")
    command = ["warm", image, "--tag", tag, "--", model, *tiny_model.ARGUMENTS, "--enforce-eager"]
    variables = {"VLLM_IMAGES_VOLUME": containers.volume()}
    assert "no image was made" in fails(vllm_images(*command, "--dtype=wrong", env=variables))
    assert not engine.inspect_image(tag)
    succeeds(vllm_images(*command, env=variables))
    assert engine.inspect_image(tag)
    assert not engine.run("ps", "--all", "--quiet", "--filter=name=vllm-images-warm-").stdout


@slow
def test_the_manuals_commands_give_a_server_that_answers(same_choices, containers):
    """With the real model. The tags are the test's own, and the server is asked from inside its container."""
    names = {"smol": builds.new_tag(containers), "smol:warm": builds.new_tag(containers)}
    build, warm, run = (
        [names.get(word, word) for word in shlex.split(manual.bare(command))[1:]]
        for command in manual.commands(manual.read("fast-start.md"))
    )
    variables = {"VLLM_IMAGES_VOLUME": containers.volume()}
    succeeds(vllm_images("build", *same_choices, *build[1:]))
    succeeds(vllm_images(*warm, env=variables))
    del run[run.index("-p") : run.index("-p") + 2]
    started = containers.engine.run(
        "run", "--detach", "--pull=never", "--network=none", *run[1:]
    ).stdout.strip()
    containers.callback(containers.engine.run, "rm", "--force", started, check=False)
    server = Server(containers.client.containers.get(started)).wait_until_ready()
    assert "Paris" in str(server.ask("/v1/chat/completions", {"model": serving.MODEL, **serving.QUESTION}))
    assert "vllm-images: note" not in server.log
    port = free_port()
    command = command_line("serve", "--image", names["smol:warm"], "--port", port)
    environment = os.environ | variables | {"HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as served:
        try:
            line = served.stdout.readline()
            assert "Paris" in subprocess.run(shlex.split(line), capture_output=True, text=True).stdout
        finally:
            served.terminate()


@slow
def test_the_acceptance_test_takes_the_images_model(warmed, containers):
    done = vllm_images("test", warmed, env={"HF_HUB_OFFLINE": "1", "VLLM_IMAGES_VOLUME": containers.volume()})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Downloading" not in done.stderr
