"""One emulated engine for the whole run, and the tiny locks for aarch64. The builds share its layer cache."""

import socket
import tempfile
from contextlib import ExitStack, closing

import pytest

import docker
from support import emulated
from support.command import succeeds
from support.containers import Containers
from support.engines import throwaway_folder
from support.stand_ins import Machine, tiny_cuda, upstream_hosts


@pytest.fixture(scope="session")
def ports():
    """For the stand-in hosts, which start after the engine that has to reach them."""
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]


@pytest.fixture(scope="session")
def engine(ports):
    with throwaway_folder("emulated-") as folder, emulated.started(folder, ports) as started:
        yield started


@pytest.fixture
def containers(engine):
    with closing(docker.from_env(environment=engine.env)) as client, Containers(engine, client) as made:
        yield made


@pytest.fixture(scope="session")
def machine(engine):
    """The stand-ins' libraries are compiled by the images' own gcc, in the Dockerfiles' stage `system`."""
    succeeds(emulated.plain_build(engine, "--target=system", options=["--tag=system"]))
    scratch = tempfile.gettempdir()
    options = (
        "--rm",
        "--interactive",
        "--pull=never",
        "--network=none",
        f"--platform={emulated.PLATFORM}",
        f"--volume={scratch}:{scratch}",
    )
    host = f"--host={engine.env['DOCKER_HOST']}"
    return Machine("aarch64", (*engine.command(host, "run", *options), "system", "gcc"))


@pytest.fixture(scope="session")
def inputs(machine, ports, tmp_path_factory):
    """Each device's options and variables for `vllm-images build`."""
    cuda = tiny_cuda(tmp_path_factory.mktemp("cuda"), machine)
    with upstream_hosts(tmp_path_factory.mktemp("cpu"), machine, ports) as hosts:
        # As for a newcomer, the command chooses the CPU image's sources.
        yield {"cpu": ([], hosts.environment | {"SOURCES": "auto"}), "cuda": (cuda.options, cuda.environment)}
