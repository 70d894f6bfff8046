"""`vllm-images publish`: tiny images with the stand-in server, real registries on loopback, and both cosigns."""

import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from support import builds, manual, tiny_model
from support.command import command_line, succeeds, vllm_images
from support.containers import free_port
from support.engines import throwaway_engine, throwaway_folder
from support.fetched import from_conda_forge, from_debian
from support.projects import write_image_file
from support.registry import LOGIN, loopback_registry
from support.self_signed import write_certificate
from support.signing import signer
from support.stand_ins import stand_in_kernels
from support.trust_root import trust_root
from vllm_images.base import local_base
from vllm_images.network import host_network
from vllm_images.publish import registry as pushing
from vllm_images.publish.cosign import ready
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.platform import SUITE

pytestmark = pytest.mark.cpu
slow = pytest.mark.slow

TYPES = ("cyclonedx", "slsaprovenance1")
RESUMED = "passed its test in an earlier run"


@pytest.fixture(scope="module")
def cosign3(tmp_path_factory):
    with signer(tmp_path_factory.mktemp("cosign 3"), from_conda_forge("cosign=3.0")) as made:
        yield made
    assert made.asked == []


@pytest.fixture(scope="module")
def cosign2(tmp_path_factory):
    with signer(tmp_path_factory.mktemp("cosign 2"), from_debian("cosign", SUITE)) as made:
        yield made
    assert made.asked == []


@pytest.fixture(scope="module")
def registry(tmp_path_factory, engine):
    with loopback_registry(tmp_path_factory.mktemp("registry")) as served:
        yield served
    served.remove_names(engine)


@pytest.fixture(scope="module")
def locked(hosts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my team")
    tiny_model.write_model(folder / "model")
    keys = {"packages": [stand_in_kernels(folder).name], "sources": "upstream", "model": {"name": "./model"}}
    succeeds(vllm_images("lock", "--file", write_image_file(folder, **keys), env=hosts.environment))
    return SimpleNamespace(folder=folder, keys=keys)


@pytest.fixture(scope="module")
def team(locked, hosts, tmp_path_factory, engine, module_containers):
    """Makes a folder with an image file, and returns a function that runs the command there."""

    def make(**keys):
        folder = shutil.copytree(locked.folder, tmp_path_factory.mktemp("copy") / "my team")
        # No earlier test's image is this one.
        write_image_file(folder, **locked.keys | {"labels": {"test": uuid.uuid4().hex}} | keys)

        def run(*arguments, env=None, status=0, line=command_line):
            environment = os.environ | hosts.environment | (env or {})
            done = subprocess.run(
                line(*arguments), cwd=folder, env=environment, capture_output=True, text=True
            )
            for kept in set(re.findall(r"vllm-images-publish:\w+", done.stderr)):
                module_containers.callback(engine.run, "rmi", kept, f"{kept}-built", check=False)
            assert done.returncode == status, done.stdout + done.stderr
            assert arguments[0] != "publish" or len(done.stdout.splitlines()) == (status == 0)
            return done

        return run

    return make


def assert_is_signed(cosign, pinned, env=None):
    succeeds(cosign.verify(pinned, env=env))
    (sbom,), (provenance,) = (cosign.attested(pinned, kind, env) for kind in TYPES)
    assert "stand-in-kernels" in {each["name"] for each in sbom["predicate"]["components"]}
    assert provenance["predicate"]["buildDefinition"]["resolvedDependencies"]
    assert [each["digest"]["sha256"] for each in provenance["subject"]] == [pinned[-64:]]
    assert "vllm-images-publish" not in json.dumps([sbom, provenance])


def test_an_image_is_pushed_attested_and_signed_before_its_tag_moves(
    engine, hosts, registry, cosign3, monkeypatch
):
    """With the base, because compressing even a tiny vLLM image takes too long for the quick tests."""
    for name, value in cosign3.environment.items():
        monkeypatch.setenv(name, value)
    image = engine.inspect_image(hosts.environment.get("BASE_IMAGE", "debian:trixie-slim"))["Id"]
    repository = f"{registry.address}/ml/base"
    with pushing.uploaded(engine, image, repository) as digest:
        ready(str(cosign3.key)).sign(engine, f"{repository}@{digest}")
    tag = f"{repository}:1"
    assert registry.digest(tag) is None
    pushing.move_tags(engine, image, {tag: digest})
    succeeds(cosign3.verify(tag))
    for kind in TYPES:
        (statement,) = cosign3.attested(tag, kind)
        assert statement["subject"] == [{"name": repository, "digest": {"sha256": digest[-64:]}}]


@pytest.fixture(scope="module")
def published(team, registry, cosign3):
    tags = [f"{registry.address}/ml/first:1", f"{registry.address}/ml/first:latest"]
    run = team(tag=tags)
    done = run("publish", "--key", cosign3.key, "--no-server-test", env=cosign3.environment)
    return SimpleNamespace(run=run, tags=tags, pinned=done.stdout.strip(), said=done.stderr)


@slow
def test_the_image_file_becomes_a_signed_digest_of_the_tested_image(published, registry, cosign3):
    for tag in published.tags:
        assert published.pinned == f"{published.tags[0]}@{registry.digest(tag)}"
    tested = registry.manifest(published.tags[0]).json()["config"]["digest"]
    assert re.search(rf"^{tested}: \d+ passed", published.said, re.MULTILINE)
    assert_is_signed(cosign3, published.pinned)


@slow
def test_a_second_run_adds_nothing_and_a_run_with_the_server_test_runs_it(
    published, registry, cosign3, engine
):
    before = registry.stored_bytes()
    again = published.run("publish", "--key", cosign3.key, "--no-server-test", env=cosign3.environment)
    assert (again.stdout.strip(), registry.stored_bytes()) == (published.pinned, before)
    assert RESUMED in again.stderr and "doctor:" not in again.stderr
    served = published.run("publish", "--key", cosign3.key, env=cosign3.environment)
    assert "passed   server: starts" in served.stderr
    assert_is_signed(cosign3, served.stdout.strip())
    (name,) = set(re.findall(r"vllm-images-publish:\w+", served.stderr))
    assert not engine.inspect_image(name) and not engine.inspect_image(f"{name}-built")


@slow
def test_another_key_signs_beside_the_first_and_each_cosign_reads_the_others_work(
    published, cosign2, cosign3
):
    env = cosign2.environment | {"SIGNING_KEY": cosign2.key.read_text()}
    published.run("publish", "--key=env://SIGNING_KEY", "--no-server-test", env=env)
    for one, other in ((cosign2, cosign3), (cosign3, cosign2)):
        assert_is_signed(one, published.pinned)
        key = f"--key={other.folder / 'cosign.pub'}"
        succeeds(one.run("cosign", "verify", key, "--insecure-ignore-tlog", published.pinned))


@slow
def test_an_image_that_fails_its_test_is_not_pushed(published, team, registry, engine):
    run, before = team(env={"VLLM_STAND_IN_FAULT": "crashes"}), registry.stored_bytes()
    for _ in range(2):
        said = run("publish", "--unsigned", "--tag", published.tags[0], status=1).stderr
        assert "code: test-failed" in said
    assert engine.inspect_image(re.search(r"keeps the image as (\S+)\.", said)[1])
    assert registry.stored_bytes() == before
    assert published.pinned.endswith(registry.digest(published.tags[0]))


@slow
def test_a_failed_signature_leaves_the_tags_and_the_next_run_resumes(
    published, team, registry, cosign3, engine
):
    tag, run = f"{registry.address}/ml/resumed:1", team(model={"name": "./model", "warm": True})
    old = run("publish", published.tags[0], "--tag", tag, "--unsigned", "--no-server-test").stdout.strip()
    assert cosign3.verify(old).returncode
    options = ["publish", "--tag", tag, "--key", cosign3.key, "--no-server-test"]
    # Only `cosign sign` has this setting, so both attestations are there when it fails.
    failed = run(*options, env=cosign3.environment | {"COSIGN_PAYLOAD": "absent"}, status=2)
    assert "Warmed" in failed.stderr and "code: sign-failed" in failed.stderr
    assert old.endswith(registry.digest(tag))
    assert engine.inspect_image(tag)["Id"] == engine.inspect_image(published.tags[0])["Id"]
    done = run(*options, env=cosign3.environment)
    assert RESUMED in done.stderr and "Warmed" not in done.stderr
    assert done.stdout.strip() == f"{tag}@{registry.digest(tag)}" != old
    assert "vllm-images.warmed-on" in engine.inspect_image(tag)["Config"]["Labels"]
    assert_is_signed(cosign3, done.stdout.strip())


@slow
def test_a_second_registry_that_is_away_leaves_the_first_ones_tag(published, registry):
    tag, away = f"{registry.address}/ml/half:1", f"127.0.0.1:{free_port()}"
    options = ["--unsigned", "--no-server-test", "--tag", tag, "--tag", f"{away}/ml/half:1"]
    said = published.run("publish", *options, status=2).stderr
    assert "code: push-failed" in said and f"docker login {away}" in said
    assert registry.digest(tag) is None


@slow
def test_an_image_that_is_swapped_before_its_push_is_noticed(published, registry, engine, hosts, monkeypatch):
    def push_another(engine, name):
        engine.run("tag", hosts.environment["BASE_IMAGE"], name)
        return push(engine, name)

    push, image = pushing.push, engine.inspect_image(published.tags[0])["Id"]
    monkeypatch.setattr(pushing, "push", push_another)
    repository = f"{registry.address}/ml/swapped"
    with pytest.raises(ToolError, match="is not the image that was tested"):
        pushing.uploaded(engine, image, repository).__enter__()
    with pytest.raises(ToolError, match="now names sha256:"):
        pushing.move_tags(engine, image, {f"{repository}:1": registry.digest(published.tags[0])})


@slow
def test_a_wrong_password_is_found_before_the_build(published, cosign3):
    env = cosign3.environment | {"COSIGN_PASSWORD": "another"}
    said = published.run("publish", "--key", cosign3.key, env=env, status=2).stderr
    assert "COSIGN_PASSWORD" in said and "Building" not in said


@slow
def test_warm_and_test_take_the_image_files_image(team, containers, engine):
    run = team(tag=(tag := builds.new_tag(containers)))
    containers.callback(engine.run, "rmi", f"{tag}-warm", check=False)
    assert f"\n{tag}: " in run("test", "--no-server-test").stdout
    run("warm", "--", "--max-model-len", "128")
    assert "vllm-images.warmed-on" in engine.inspect_image(f"{tag}-warm")["Config"]["Labels"]


@slow
def test_the_guides_commands_publish_and_verify(team, registry, cosign3):
    section = manual.read("guides/team-image.md").partition("## Publish it")[2].partition("\n## ")[0]
    script = [f'vllm-images() {{ {shlex.join(command_line())} "$@"; }}', *manual.commands(section)]
    run = team(tag=f"{registry.address}/ml/guide:1")
    done = run("\n".join(script), env=cosign3.environment, line=lambda text: ["bash", "-ec", text])
    assert done.stdout.count("application/vnd.in-toto+json") == len(TYPES)


@slow
def test_the_guides_policy_admits_only_the_signed_image(published, registry, cosign3, tmp_path):
    blocks = manual.blocks(
        manual.read("guides/kubernetes.md").replace("registry.example.com", registry.address), "yaml"
    )
    policy, keyless = (yaml.safe_load(each) for each in blocks if "rekor" in each)
    (attestor,) = policy["spec"]["attestors"]
    public_key = attestor["cosign"]["key"]["data"] = (cosign3.folder / "cosign.pub").read_text()
    cosign3.confine(from_conda_forge("kyverno-cli=1.17", "kyverno"))

    def admits(*images):
        containers = [{"name": f"c{number}", "image": image} for number, image in enumerate(images)]
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "vllm"},
            "spec": {"containers": containers},
        }
        with trust_root(public_key) as attestor["cosign"]["tuf"]:
            attestor["cosign"]["ctlog"]["url"] = attestor["cosign"]["tuf"]["mirror"]
            for name, document in {"policy": policy, "pod": pod}.items():
                (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(document))
            done = cosign3.run(
                "kyverno", "apply", tmp_path / "policy.yaml", "--registry", f"--resource={tmp_path}/pod.yaml"
            )
        assert "pass: 1, fail: 0" in done.stdout or "was not published with" in done.stdout, (
            done.stdout + done.stderr
        )
        return done.returncode == 0

    tags = [f"{registry.address}/{name}:1" for name in ("ml/unsigned", "sidecar")]
    published.run("publish", "--unsigned", "--no-server-test", *(f"--tag={tag}" for tag in tags))
    assert admits(published.pinned, tags[1])
    assert not admits(published.pinned, tags[0])
    attestor["cosign"] = keyless
    assert not admits(published.pinned)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A registry with TLS and a login, and a home folder with its CA where Docker Desktop keeps that."""
    home = tmp_path_factory.mktemp("home")
    pem = write_certificate(home)
    with throwaway_folder() as folder, loopback_registry(folder, pem) as served:
        (certificates := home / ".docker/certs.d" / served.address).mkdir(parents=True)
        yield SimpleNamespace(registry=served, home=home, pem=pem, certificates=certificates)


def client_of(engine, folder):
    """Variables for that engine, with logins of their own."""
    (folder / "cli-plugins").symlink_to(Path(engine.env["DOCKER_CONFIG"], "cli-plugins"))
    return {
        "DOCKER_HOST": engine.env["DOCKER_HOST"],
        "DOCKER_CONFIG": str(folder),
        "PATH": engine.env["PATH"],
    }


def log_in(folder, registry):
    login = base64.b64encode(":".join(LOGIN).encode()).decode()
    (folder / "config.json").write_text(json.dumps({"auths": {registry.address: {"auth": login}}}))


@slow
@pytest.mark.parametrize("containerd_store", [True, False], ids=["containerd", "classic"])
def test_a_registry_with_tls_and_a_login(containerd_store, published, team, guarded, cosign2, tmp_path):
    """The containerd store builds and warms the image, and the classic one publishes one that it has pulled."""
    registry, run = guarded.registry, team(model={"name": "./model", "warm": True})
    tag = f"{registry.address}/ml/{'built' if containerd_store else 'pulled'}:1"
    options = ["publish", "--tag", tag, "--key", cosign2.key, "--no-server-test"]
    with throwaway_engine(containerd_store) as engine:
        if containerd_store:
            local_base(host_network(), engine=engine)
        else:
            engine.run("pull", published.pinned)
            options.append(published.pinned)
        env = client_of(engine, tmp_path) | {"VLLM_IMAGES_STATE": str(tmp_path / "state")}
        env |= cosign2.environment | {"PATH": f"{cosign2.folder}:{env['PATH']}", "HOME": str(guarded.home)}
        assert f"docker login {registry.address}" in run(*options, env=env, status=2).stderr
        log_in(tmp_path, registry)
        (guarded.certificates / "ca.crt").unlink(missing_ok=True)
        assert "code: sign-failed" in run(*options, env=env, status=2).stderr
        assert registry.digest(tag) is None
        shutil.copy(guarded.pem, guarded.certificates / "ca.crt")
        done = run(*options, env=env)
        tested = engine.inspect_image(tag)["Id"]
    assert RESUMED in done.stderr
    assert done.stdout.strip() == f"{tag}@{registry.digest(tag)}"
    assert tested in (registry.digest(tag), registry.manifest(tag).json()["config"]["digest"])
    zstd = ("application/vnd.oci.image.layer.v1.tar+zstd", "zstd")
    gzip = ("application/vnd.docker.image.rootfs.diff.tar.gzip", "gzip")
    assert registry.compressions(tag) == {zstd if containerd_store else gzip}
    assert_is_signed(cosign2, done.stdout.strip(), env | {"SSL_CERT_FILE": str(guarded.pem)})
