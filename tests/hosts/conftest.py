"""One user's host for the whole run, with the tiny locks on it. The builds share its layer cache."""

from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from support.command import succeeds
from support.stand_ins import tiny_cuda, upstream_hosts
from support.user_host import user_host
from support.user_host.habits import Inputs, serve_once, site_options


@pytest.fixture(scope="session")
def host():
    with user_host() as started:
        yield started


@pytest.fixture(scope="session")
def command(host):
    """The checkout's own `vllm-images`, on the host's Python."""
    succeeds(host.run("make", ".venv/bin/vllm-images"))
    return "vllm-images"


@pytest.fixture(scope="session")
def cpu(host, tmp_path_factory):
    """The stand-ins of the upstream hosts are on the host's network, so that a build reaches them by the bridge."""
    with ExitStack() as stack:
        with host.network():
            served = stack.enter_context(upstream_hosts(tmp_path_factory.mktemp("upstream")))
        mirrors = {}
        for name in ("TORCH_INDEX", "VLLM_INDEX", "GITHUB_MIRROR"):
            url = urlsplit(served.environment[name])
            mirrors[name] = url._replace(netloc=stack.enter_context(host.on_the_lan(url.port))).geturl()
        locks = host.upload(served.locks, "cpu-locks")
        arguments = [f"--build-arg={name}={url}" for name, url in mirrors.items()]
        plain = [*site_options(host), f"--build-context=locks={locks}", *arguments]
        yield Inputs(mirrors | {"VLLM_IMAGES_LOCKS": locks}, [], plain)


@pytest.fixture(scope="session")
def cuda(host, tmp_path_factory):
    tiny = tiny_cuda(tmp_path_factory.mktemp("cuda"))
    locks, wheels = host.upload(tiny.locks, "cuda-locks"), host.upload(tiny.wheelhouse, "cuda wheels")
    plain = [*site_options(host), f"--build-context=locks={locks}", f"--build-context=wheelhouse={wheels}"]
    return Inputs({"VLLM_IMAGES_LOCKS": locks}, ["--device", "cuda", "--wheelhouse", wheels], plain)


@pytest.fixture(scope="session")
def first_serve(host, cpu):
    """`make serve` on an engine that has only the base. It leaves the image vllm-openai:cpu."""
    return serve_once(host, "make", "serve", env=cpu.variables, timeout=1800)
