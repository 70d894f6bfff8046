"""A committed image file with a base in a registry, through the real stages on the tiny lock."""

import json
import subprocess

import pytest

from support import builds
from support.command import fails, succeeds, vllm_images
from support.projects import make_project, write_image_file
from support.registry import loopback_registry
from vllm_images import base
from vllm_images.image_file import base_key, repository
from vllm_images.report import attestations
from vllm_tools.spec.wheels import sha256

pytestmark = [pytest.mark.cpu, pytest.mark.slow]


def commit(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["add", "."], ["commit", "--quiet", "--allow-empty", "--message=Change"]):
        subprocess.run([*git, *words], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_the_locked_base_is_built_on_and_every_input_is_named(hosts, engine, client, containers, tmp_path):
    if not (debian := hosts.environment.get("BASE_IMAGE")):
        pytest.skip("needs a base that is made on this host")
    env, team = hosts.environment | {"BASE_IMAGE": ""}, tmp_path / "team"
    make_project(team / "acme", "acme")
    subprocess.run(["git", "init", "--quiet", team], check=True)
    remote = "https://ci:hunter2@example.com/acme/image.git"
    subprocess.run(["git", "-C", team, "remote", "add", "origin", remote], check=True)

    with loopback_registry(tmp_path) as registry:
        name = f"{registry.address}/debian:13"
        containers.callback(engine.run, "image", "rm", "--no-prune", name, check=False)

        def push(image):
            engine.run("tag", image, name)
            engine.run("push", name)
            digest = registry.manifest(name).headers["Docker-Content-Digest"]
            containers.callback(engine.run, "image", "rm", "--no-prune", f"{name}@{digest}", check=False)
            return digest

        file = write_image_file(team, base=name, packages=["./acme"], sources="upstream")
        lock = file.with_suffix(".lock")
        assert "gave no digest" in fails(vllm_images("lock", "--file", file, env=env))
        locked = push(containers.derive(debian, "LABEL which=first", {}))
        succeeds(vllm_images("lock", "--file", file, env=env))
        moved = push(containers.derive(debian, "LABEL which=second", {}))
        commit(team)
        earlier = builds.build(containers, "--file", file, env=env)
        revision = commit(team)
        image = builds.build(containers, "--file", file, env=env)
        hashes = {
            f"lock/{path.relative_to(lock)}": sha256(path) for path in lock.rglob("*.*") if path.is_file()
        }
        succeeds(vllm_images("lock", "--file", file, "--upgrade", env=env))

    assert "is up to date" in succeeds(vllm_images("lock", "--file", file, env=env))
    assert (lock / base_key.LOCK).read_text() == f"{name}@{moved}\n"
    assert builds.layers(client, earlier) == builds.layers(client, image)
    wanted = {"which": "first", base.NAME_LABEL: name, base.DIGEST_LABEL: locked}
    wanted |= {repository.SOURCE: "https://example.com/acme/image", repository.REVISION: revision}
    assert wanted.items() <= client.images.get(image).labels.items()

    made = attestations(engine, image)
    assert not [word for word in ("hunter2", str(tmp_path)) if word in json.dumps(made)]
    inputs = made["slsaprovenance1"]["buildDefinition"]["resolvedDependencies"]
    of_lock = {each["name"]: each["digest"]["sha256"] for each in inputs if each["name"].startswith("lock/")}
    assert of_lock.items() <= hashes.items()
    assert {"runtime.txt", "vllm-image.json", "acme.txt"} <= {name.rpartition("/")[2] for name in of_lock}
    components = made["cyclonedx"]["components"]
    python = {
        each["purl"]: each
        for each in components
        if each.get("purl", "").startswith(("pkg:pypi", "pkg:generic"))
    }
    assert "pkg:generic/acme@1.0" in python and any(purl.startswith("pkg:pypi/uv@") for purl in python)
    assert [purl for purl, each in python.items() if "hashes" not in each] == []
