"""`vllm-images test`. Its checks pass on a real server in test_serving.py, and here each one meets its fault.

The faults of a model need no container, and are in tests/unit/test_tasks.py.
"""

from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from xml.etree import ElementTree

import pytest

from support import builds, manifests
from support.command import vllm_images
from vllm_images import acceptance
from vllm_images.acceptance import checks
from vllm_images.acceptance.pod import prepare_pod
from vllm_images.acceptance.results import Failed, junit


@pytest.fixture(scope="module")
def tiny(hosts, module_containers):
    return builds.build(module_containers, env=hosts.environment)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "a model").mkdir()
    (tmp_path / "a model/config.json").write_text("{}")
    return tmp_path / "a model"


@pytest.fixture
def pod(engine, tiny, model):
    with ExitStack() as cleanup:
        yield prepare_pod(engine, tiny, "cpu", str(model), cleanup)


def outcomes(report):
    return {case.get("name"): case[0].tag for case in ElementTree.parse(report).iter("testcase")}


@pytest.mark.cpu
def test_a_sound_server_passes_and_the_doctors_faults_fail_the_image(tiny, model, tmp_path, client):
    before = (client.containers.list(all=True), client.volumes.list())
    done = vllm_images("test", tiny, "--model", model, "--junit", tmp_path / "out/junit.xml")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "failed   doctor" in done.stdout
    assert done.stdout.count("passed   server") == 8, done.stdout
    assert "failure" in outcomes(tmp_path / "out/junit.xml").values()
    assert (client.containers.list(all=True), client.volumes.list()) == before


@pytest.mark.cpu
def test_a_route_that_the_image_opens_does_not_fail_it(pod):
    with replace(pod, options=[*pod.options, "--env=OPEN_ROUTES=/invocations"]).server() as server:
        checks.starts(server)
        assert "refuse" in checks.needs_its_key(server)


@pytest.mark.cpu
def test_the_server_runs_under_the_manifests_rules(pod):
    wanted = manifests.restrictions("cpu", "claim")
    with pod.server() as server:
        details = server.details()
    host = details["HostConfig"]
    assert not details["Config"]["User"].startswith("0:")
    found = [host[key] for key in ("ReadonlyRootfs", "CapDrop", "SecurityOpt", "ShmSize", "Tmpfs")]
    assert found == [wanted[key] for key in ("read_only", "cap_drop", "security_opt", "shm_size", "tmpfs")]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("options", "check", "message"),
    [
        (["--env=VLLM_STAND_IN_FAULT=crashes"], checks.starts, "status 1 before it was ready"),
        (["--no-healthcheck"], checks.turns_healthy, "no health check"),
        (
            ["--env=VLLM_STAND_IN_FAULT=ignores SIGTERM", "--env=STOP_GRACE_SECONDS=60"],
            lambda server: checks.stops_in_time(server, 1),
            "had to be killed",
        ),
    ],
)
def test_a_fault_fails_its_check(pod, options, check, message):
    with (
        replace(pod, options=[*pod.options, *options]).server() as server,
        pytest.raises(Failed, match=message),
    ):
        checks.starts(server)
        check(server)


@pytest.mark.cpu
def test_without_the_launcher_routes_are_open_and_a_dead_worker_looks_like_success(pod):
    options = [*pod.options, "--entrypoint=/opt/venv/bin/vllm", "--env=SKIP_SITECUSTOMIZE=1"]
    with replace(pod, options=options, arguments=["serve", *pod.arguments]).server() as server:
        checks.starts(server)
        with pytest.raises(Failed, match="no key reached /invocations"):
            checks.needs_its_key(server)
        with pytest.raises(Failed, match="ended with status 0"):
            checks.fails_when_a_worker_dies(server)


@pytest.mark.cpu
def test_a_missing_image_cannot_be_tested(engine, tmp_path):
    done = vllm_images("test", "vllm-images-test-absent", "--junit", tmp_path / "junit.xml")
    assert (done.returncode, outcomes(tmp_path / "junit.xml")) == (2, {"could test": "error"})


@pytest.mark.cpu
def test_the_timeout_applies_to_the_doctor_and_to_the_start(tiny, model, containers):
    lines = "ENV VLLM_STAND_IN_LOAD_SECONDS=600\nCOPY slow.py /opt/venv/lib/python3.13/site-packages/torch/__init__.py"
    slow = containers.derive(tiny, lines, {"slow.py": "import time; time.sleep(600)"})
    done = vllm_images("test", slow, "--model", model, "--timeout", "1")
    assert "failed   server: starts: it did not become ready within 1 s" in done.stdout
    assert "doctor: vllm-op: could not check: it did not finish within 1 s" in done.stdout


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fault", "outcomes_of_the_first_server"),
    [("is mute", "passed failed failed passed"), ("dies when asked", "passed failed skipped skipped")],
)
def test_a_failed_servers_log_is_shown_once(pod, fault, outcomes_of_the_first_server):
    faulty = replace(pod, options=[*pod.options, f"--env=VLLM_STAND_IN_FAULT={fault}"])
    with closing(acceptance._servers(faulty, 120)) as results:
        cases = list(islice(results, 4))
    assert " ".join(case.outcome for case in cases) == outcomes_of_the_first_server
    assert junit("image", cases).count(b"compiled its kernel") == 1
    assert ("error in the log was: ValueError: a planted reason" in cases[1].lines()) == ("dies" in fault)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("flags", "status", "outcome", "said"),
    [
        ([], 2, "error", "The engine has no GPU, so no server was started"),
        (["--no-server-test"], 0, "skipped", "skipped  server: streams: left out by --no-server-test"),
    ],
)
def test_with_no_gpu_only_the_doctor_runs(engine, image, tmp_path, flags, status, outcome, said):
    if "nvidia" in engine.info["Runtimes"]:
        pytest.skip("this engine has a GPU")
    done = vllm_images("test", image, *flags, "--junit", tmp_path / "junit.xml")
    assert done.returncode == status, done.stdout + done.stderr
    assert said in done.stdout + done.stderr
    assert set(outcomes(tmp_path / "junit.xml").values()) == {"system-out", "skipped", outcome}
