"""Options and fixtures of the container tests: `pytest tests/docker --device cpu|cuda`."""

import os
from contextlib import closing

import pytest

import docker
from support import builds
from support.containers import Containers
from support.stand_ins import tiny_cuda, upstream_hosts
from vllm_images import engine as engines
from vllm_images import hub, network
from vllm_tools.spec.errors import ToolError

TARGETS = {"image": "vllm-openai", "test_image": "vllm-test", "dev_image": "vllm-dev"}
# The files whose slow tests make up each suite. Those of any other file belong to `contents`.
SUITES = {
    "contents": "",
    "serving": "compose crashes disaggregated extras helm kinds lifecycle official_image_guide vllms_own_tests",
    "fast-start": "fast_start",
    "models": "adapters model_layers ready_to_serve",
    "builds": "debian_fix extras_builds installed_command planted_faults stand_in_builds team_image",
    "shipping": "offline origin other_hosts private_engine publish registry scanners",
    "patches": "cuda_kernels cuda_options dev_image own_source",
    "gpu-code": "cuda_jit cuda_modules",
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), default="cpu", help="whose images to test")
    parser.addoption("--image", help="the vllm-openai image to test (default: vllm-openai:DEVICE)")
    parser.addoption("--tag", help="the tag of the three targets' images (default: DEVICE)")
    parser.addoption("--wheelhouse", help="the wheelhouse that they were built with, for tests that rebuild")
    parser.addoption("--suite", choices=SUITES, help="run only this suite of slow tests")
    parser.addoption("--targets", default=",".join(TARGETS.values()), help="comma-separated targets to test")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "full_size: uses an image under test; set by its fixtures, not by hand"
    )
    if unknown := set(_targets(config)) - set(TARGETS.values()):
        raise pytest.UsageError(f"--targets: {sorted(unknown)} is not among {list(TARGETS.values())}")


def pytest_generate_tests(metafunc):
    if "any_image" in metafunc.fixturenames:
        metafunc.parametrize("any_image", _targets(metafunc.config), indirect=True, scope="session")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "built" in item.fixturenames:
            item.add_marker("full_size")
    other_device = "cuda" if config.getoption("device") == "cpu" else "cpu"
    unlisted = {fixture for fixture, target in TARGETS.items() if target not in _targets(config)}
    suite = config.getoption("suite")
    left_out = [
        item
        for item in items
        if item.get_closest_marker(other_device)
        or unlisted & set(item.fixturenames)
        or suite not in (None, _suite(item))
    ]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def _suite(item):
    if item.get_closest_marker("slow"):
        file = item.path.stem.removeprefix("test_")
        return next((name for name, files in SUITES.items() if file in files.split()), "contents")
    return None


def _targets(config):
    return config.getoption("targets").split(",")


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.getoption("device")


@pytest.fixture(scope="session")
def engine():
    try:
        return engines.connect()
    except ToolError as error:
        pytest.exit(str(error), returncode=1)


@pytest.fixture(scope="session")
def client(engine):
    # The SDK does not follow the client's contexts, which Docker Desktop and rootless engines use.
    host = engine.run("context", "inspect", "--format", "{{.Endpoints.docker.Host}}").stdout.strip()
    with closing(docker.from_env(environment=engine.env | {"DOCKER_HOST": host}, timeout=300)) as sdk:
        yield sdk


@pytest.fixture(scope="session")
def built(engine, device, pytestconfig):
    """Gives the name of a target's image under test."""

    def name_of(target):
        tag = pytestconfig.getoption("tag") or device
        name = (target == "vllm-openai" and pytestconfig.getoption("image")) or f"{target}:{tag}"
        if not engine.inspect_image(name):
            pytest.fail(
                f"There is no image {name}. Build it with `make images DEVICE={device}`.", pytrace=False
            )
        return name

    return name_of


@pytest.fixture(scope="session")
def image(built):
    return built("vllm-openai")


@pytest.fixture(scope="session")
def same_choices(image, device, client, pytestconfig):
    """The options of `vllm-images build` that give the image under test. The release comes fourth."""
    labels = client.images.get(image).labels
    options = ["--device", device, "--release", labels["vllm-images.release"]]
    if device == "cpu":
        options += ["--sources", labels["vllm-images.sources"], "--cpu-isa", labels["vllm-images.cpu-isa"]]
    else:
        options += ["--gpu", labels["vllm-images.gpu"]]
    if wheelhouse := pytestconfig.getoption("wheelhouse"):
        options += ["--wheelhouse", os.path.abspath(wheelhouse)]
    return options


@pytest.fixture(scope="session")
def test_image(built):
    return built("vllm-test")


@pytest.fixture(scope="session")
def dev_image(built):
    return built("vllm-dev")


@pytest.fixture(scope="session")
def any_image(built, request):
    return built(request.param)


def _containers(engine, client):
    with Containers(engine, client) as made:
        yield made


containers = pytest.fixture(_containers, name="containers")
module_containers = pytest.fixture(_containers, name="module_containers", scope="module")
session_containers = pytest.fixture(_containers, name="session_containers", scope="session")


@pytest.fixture(scope="session")
def hub_options():
    """SDK options for a container that downloads a model. They use `mounts`, and leave `volumes` free."""
    host = network.host_network()
    options = {"network_mode": "host", "environment": hub.container_variables(host), "mounts": []}
    if host.ca_file:
        bundle = str(network.shared_bundle(host.ca_file))
        options["mounts"].append(docker.types.Mount(hub.CA_IN_CONTAINER, bundle, "bind", read_only=True))
    return options


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, engine):
    """Loopback stand-ins of the upstream hosts, with a tiny lock."""
    with upstream_hosts(tmp_path_factory.mktemp("hosts")) as served:
        served.environment = builds.with_local_base(served.environment)
        yield served


@pytest.fixture(scope="session")
def cuda_lock(tmp_path_factory):
    """The tiny CUDA lock, and the wheelhouse that goes with it."""
    return tiny_cuda(tmp_path_factory.mktemp("tiny cuda"))
