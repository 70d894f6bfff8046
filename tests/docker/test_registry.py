"""Pushing, registry caches, builders and repeatable digests, on throwaway engines.

The real stages build the stand-in wheels, and compile a stand-in vLLM whose kernels take a second.
"""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

from support.command import fails, succeeds, vllm_images
from support.containers import free_port
from support.engines import throwaway_engine, throwaway_folder
from support.registry import loopback_registry, remote_builder
from support.stand_ins import RELEASE, upstream_hosts
from vllm_images.base import local_base
from vllm_images.network import host_network
from vllm_images.paths import CONTEXT

pytestmark = [pytest.mark.slow, pytest.mark.cpu]

ZSTD = {("application/vnd.oci.image.layer.v1.tar+zstd", "zstd")}
COMPILER_RAN = "Building CXX object"
# Every compile stamps another number into the kernels.
CMAKE = """
cmake_minimum_required(VERSION 3.26)
project(stand_in CXX)
string(RANDOM LENGTH 9 ALPHABET 123456789 stamp)
foreach(name spinloop fs_io_C _C _C_AVX2 _C_AVX512)
  add_library(${name} MODULE csrc/stamp.cpp)
  target_compile_definitions(${name} PRIVATE STAMP=${stamp})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX .abi3.so)
  install(TARGETS ${name} LIBRARY DESTINATION vllm COMPONENT ${name})
endforeach()
"""
READ_STAMP = (
    "import ctypes, vllm; print(ctypes.CDLL(vllm.__path__[0] + '/spinloop.abi3.so').stamp(), vllm.EDITION)"
)


def stand_in_source(folder, edition):
    files = {
        "CMakeLists.txt": CMAKE,
        "csrc/stamp.cpp": 'extern "C" int stamp() { return STAMP; }\n',
        "requirements/cpu.txt": "torch\n",
        "vllm/__init__.py": f"EDITION = {edition!r}\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def run(engine, image, *command):
    return engine.run("run", "--rm", "--pull=never", "--network=none", image, *command).stdout


def stamp_and_edition(engine, image):
    return run(engine, image, "python", "-c", READ_STAMP).split()


@pytest.fixture(scope="module")
def worker():
    with throwaway_engine(containerd_store=True) as engine:
        yield engine


@pytest.fixture(scope="module")
def registry():
    with throwaway_folder() as folder, loopback_registry(folder) as served:
        yield served


@pytest.fixture(scope="module")
def environment(worker, registry, tmp_path_factory):
    """The stand-in hosts, and a base in the registry, where every engine and builder finds it."""
    base = f"{registry.address}/base:13"
    worker.run("tag", local_base(host_network(), engine=worker).removeprefix("docker-image://"), base)
    worker.run("push", base)
    with upstream_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts.environment | {"BASE_IMAGE": base}


@pytest.fixture(scope="module")
def build(environment):
    return lambda engine, *options: vllm_images(
        "build", "--verbose", *options, env=environment, engine=engine
    )


@pytest.fixture(scope="module")
def pushed(build, worker, registry, tmp_path_factory):
    source = stand_in_source(tmp_path_factory.mktemp("source"), "first")
    image, cache = f"{registry.address}/vllm:first", f"{registry.address}/cache:cpu"
    said = succeeds(build(worker, "--source", source, "--push", "--tag", image, "--cache-to", cache))
    assert COMPILER_RAN in said
    stamp, _ = stamp_and_edition(worker, image)
    return SimpleNamespace(source=source, image=image, cache=cache, said=said, stamp=stamp)


@pytest.fixture(scope="module")
def classic():
    with throwaway_engine() as engine:
        yield engine


def test_a_push_has_zstd_layers_for_every_cpu_and_another_engine_runs_it(pushed, registry, classic):
    assert f"Pushed {pushed.image}" in pushed.said
    assert registry.compressions(pushed.image) == ZSTD
    classic.run("pull", pushed.image)
    assert stamp_and_edition(classic, pushed.image) == [pushed.stamp, "first"]
    assert classic.inspect_image(pushed.image)["Config"]["Labels"]["vllm-images.cpu-isa"] == "all"
    classic.run("image", "rm", pushed.image)


def test_an_empty_engine_builds_a_python_change_from_the_cache_without_compiling(build, pushed, tmp_path):
    options = ["--source", stand_in_source(tmp_path, "second"), "--cpu-isa=all", "--cache-from", pushed.cache]
    with throwaway_engine(containerd_store=True) as empty:
        said = succeeds(build(empty, *options, "--tag=again"))
        assert stamp_and_edition(empty, "again") == [pushed.stamp, "second"]
    assert COMPILER_RAN not in said
    assert "Unpacking g++" in pushed.said
    assert "Unpacking g++" not in said


def test_a_builder_gives_the_classic_store_zstd_cache_export_and_a_loaded_image(
    build, pushed, registry, classic, worker, tmp_path
):
    image = f"{registry.address}/vllm:remote"
    with remote_builder(classic, worker, tmp_path / "s") as builder:
        options = ["--builder", builder, "--source", pushed.source, "--cpu-isa=all", "--tag", image]
        succeeds(build(classic, *options, "--push", "--cache-to", f"{registry.address}/cache:remote"))
        assert registry.compressions(image) == ZSTD
        assert "remote" in registry.http.get("/v2/cache/tags/list").json()["tags"]
        assert classic.inspect_image(image) is None
        succeeds(build(classic, *options))
    assert stamp_and_edition(classic, image) == [pushed.stamp, "first"]
    classic.run("image", "rm", image)


def test_the_classic_store_reads_the_cache_and_says_that_it_pushes_gzip(build, pushed, classic):
    # Another registry, since the first has these layers already.
    with throwaway_folder() as folder, loopback_registry(folder) as other:
        image = f"{other.address}/vllm:classic"
        options = ["--source", pushed.source, "--cache-from", pushed.cache, "--push", "--tag", image]
        said = succeeds(build(classic, *options))
        assert {found for _, found in other.compressions(image)} == {"gzip"}
    assert "cannot write zstd" in said
    assert "containerd-snapshotter" in said
    assert stamp_and_edition(classic, image) == [pushed.stamp, "first"]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (
            "--cache-to=type=local,dest=unused",
            ["cannot export a build cache", "containerd-snapshotter", "--builder"],
        ),
        ("--builder=no-such-builder", ["no-such-builder", "docker buildx ls"]),
    ],
)
def test_what_the_engine_cannot_do_is_refused_before_the_build(build, classic, option, words):
    done = build(classic, option)
    message = fails(done)
    assert all(word in message for word in words), message
    assert "Building" not in done.stderr


def test_a_cache_is_exported_from_an_engine_that_has_gzip_and_zstd_layers(build, pushed, registry, worker):
    options = ["--source", pushed.source, "--cpu-isa=all"]
    succeeds(build(worker, *options, "--no-cache", "--tag=as-gzip"))
    image, cache = f"{registry.address}/vllm:mixed", f"{registry.address}/cache:mixed"
    succeeds(build(worker, *options, "--push", "--tag", image, "--cache-to", cache))
    assert "mixed" in registry.http.get("/v2/cache/tags/list").json()["tags"]


def test_a_registry_that_is_away_is_named(build, pushed, worker):
    address = f"127.0.0.1:{free_port()}"
    message = fails(build(worker, "--source", pushed.source, "--push", "--tag", f"{address}/vllm:lost"))
    assert address in message
    assert "registry" in message.splitlines()[-1]


def test_refresh_takes_debians_updates_and_later_builds_keep_them(environment, worker, registry, tmp_path):
    base = f"{registry.address}/base:aged"
    make_old = "sed -i '/^Package: sed$/,/^$/s/^Version: .*/Version: 1.0/' /var/lib/dpkg/status"
    options = ["--push", "--provenance=false", "--network=none", "--tag", base, "--file=-", str(tmp_path)]
    worker.run("buildx", "build", *options, input=f"FROM {environment['BASE_IMAGE']}\nRUN {make_old}")
    own = environment | {"BASE_IMAGE": base, "VLLM_IMAGES_STATE": str(tmp_path / "state")}

    def updates_sed(*flags):
        said = succeeds(vllm_images("build", "--verbose", "--tag=fresh", *flags, env=own, engine=worker))
        return "over (1.0)" in said, worker.inspect_image("fresh")["Id"]

    first, refreshed, later = updates_sed(), updates_sed("--refresh"), updates_sed()
    assert [updated for updated, _ in (first, refreshed, later)] == [True, True, False]
    assert first[1] != refreshed[1] == later[1]


@pytest.fixture(scope="module")
def offline(environment, worker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("offline")
    succeeds(vllm_images("fetch", folder, env=environment, engine=worker))
    yield folder
    shutil.rmtree(folder)


def test_two_builds_from_one_offline_folder_have_one_digest(build, offline, worker, registry):
    for tag in ("once", "twice"):
        assert "Unpacking g++" in succeeds(build(worker, "--offline", offline, "--no-cache", "--tag", tag))
    once, twice = worker.inspect_image("once"), worker.inspect_image("twice")
    assert once["RootFS"] == twice["RootFS"]
    # With the containerd store, an image's ID is the digest of its manifest.
    assert once["Id"] == twice["Id"]
    assert run(worker, "twice", "vllm") == "stand-in vLLM\n"
    succeeds(build(worker, "--offline", offline, "--push", "--tag", f"{registry.address}/vllm:same"))
    assert registry.manifest(f"{registry.address}/vllm:same").headers["Docker-Content-Digest"] == once["Id"]


def test_bake_pushes_zstd_and_exports_its_cache(environment, registry, worker, tmp_path):
    name = f"vllm-openai-{RELEASE.replace('.', '_')}-cpu"
    network = host_network()
    (tmp_path / "netrc").write_text(network.netrc)
    variables = {
        "REGISTRY": f"{registry.address}/baked",
        "CACHE": f"{registry.address}/baked/cache",
        "CA_FILE": network.ca_file,
        "NETRC_FILE": network.netrc and tmp_path / "netrc",
        "PYPI_INDEX": network.pypi_index,
        "DEBIAN_MIRROR": network.debian_mirror,
        "DEBIAN_SECURITY_MIRROR": network.debian_security_mirror,
    }
    given = worker.env | environment | {key: str(value) for key, value in variables.items() if value}
    # The engine has no bridge, and this buildx takes a network from a Compose file only.
    (tmp_path / "compose.yaml").write_text(f"services: {{{name}: {{build: {{network: host}}}}}}")
    files = [f"--file={tmp_path / 'compose.yaml'}", "--file=docker-bake.hcl"]
    locks = f"--set=*.contexts.locks={environment['VLLM_IMAGES_LOCKS']}"
    command = worker.command("buildx", "bake", *files, locks, name)
    succeeds(subprocess.run(command, cwd=CONTEXT, env=given, capture_output=True, text=True))
    for tag in ("cpu", f"{RELEASE}-cpu"):
        assert registry.compressions(f"{registry.address}/baked/vllm-openai:{tag}") == ZSTD
    assert registry.http.get("/v2/baked/cache/tags/list").json()["tags"] == [name]
