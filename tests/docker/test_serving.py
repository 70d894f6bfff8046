"""One real server, with compilation on, under the manifest's restrictions and a random UID.

The tests share it and run in order: the last one stops it.
"""

import random
import re

import pytest

from support import serving
from support.containers import wait_for
from support.serving import MODEL
from vllm_images.acceptance import checks
from vllm_images.serve.container import Server

pytestmark = pytest.mark.cpu

# Rootless engines map no UID above 65,536.
UID = random.randrange(20_000, 60_000)


@pytest.fixture(scope="module")
def server(module_containers, image, hub_options):
    serving.download_model(module_containers, image, hub_options)
    cache, injected = module_containers.volume(), {"VLLM_PORT": "tcp://192.0.2.1:8000"}
    arguments = ["--root-path=/llm", "--middleware=starlette.middleware.gzip.GZipMiddleware"]
    arguments.append('--allowed-origins=["*"]')
    environment = injected | {"OPEN_ROUTES": "/version"}
    return serving.start_server(
        module_containers, image, cache, UID, arguments, environment
    ).wait_until_ready()


@pytest.fixture(scope="module")
def checked(server, engine):
    """The same server, for the checks of `vllm-images test`."""
    return Server(engine, server.container.name, server.url, MODEL, {"Authorization": "Bearer key"})


def test_answer(server, checked):
    assert "Paris" in checks.answers(checked)
    assert "Paris" in server.answer()  # Through OpenAI's client.


def test_streamed_answer(checked):
    assert "Paris" in checks.streams(checked)


def test_the_key_covers_every_route_that_the_server_lists(server, checked):
    checks.needs_its_key(checked)
    routes = re.findall(r"Route: (/\S*), Methods: (\w+)", serving.log(server.container))
    assert {("/invocations", "POST"), ("/tokenize", "POST")} <= set(routes)
    with server.http() as http:
        for root in ("", "/llm"):
            answering = {path for path, how in routes if http.request(how, root + path).status_code != 401}
            assert answering == {"/health", "/ping", "/metrics", "/version"}


def test_each_key_and_a_preflight_pass_beside_the_users_middleware_and_no_key_is_logged(server):
    preflight = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    with server.http() as http:
        assert http.options("/invocations", headers=preflight).headers["Access-Control-Allow-Origin"] == "*"
        reply = http.get("/openapi.json", headers={"Authorization": f"Bearer {serving.SECOND_KEY}"})
    assert (reply.status_code, reply.headers["Content-Encoding"]) == (200, "gzip")
    assert serving.SECOND_KEY not in serving.log(server.container)


def test_the_model_was_compiled_into_this_users_and_cpus_cache(server):
    libraries = server.container.exec_run(["find", "/cache", "/tmp", "-name", "*.so"]).output.decode().split()
    assert server.container.exec_run(serving.FIND_COMPILED).output.endswith(b".so\n")
    assert all(re.match(rf"/cache/user-{UID}/cpu-\w{{8}}/", path) for path in libraries), libraries


def test_vllm_took_the_images_answer_about_the_models_class(server):
    # An answer that vLLM works out for itself replaces the link with a file.
    # Which class serves the model depends on the release, so no answer at all may be a file.
    find = ["find", "/cache", "-path", "*/modelinfos/*.json", "-printf", "%y"]
    assert set(server.container.exec_run(find).output.decode()) == {"l"}


def test_nothing_tried_to_write_elsewhere(server):
    # huggingface_hub keeps a model's file list readable to its downloader alone, and does without it.
    log = re.sub("Ignoring corrupted tree cache file .*", "", serving.log(server.container))
    assert not re.search("Traceback|Permission denied|Read-only file system", log), log


def test_health_check_follows_the_port(server, checked):
    checks.turns_healthy(checked)
    server.container.reload()
    assert server.url.rpartition(":")[2] in server.container.attrs["State"]["Health"]["Log"][-1]["Output"]


def test_no_zombies(server):
    def none():
        states = [state for state, _ in serving.processes(server.container)]
        return len(states) > 3 and "Z" not in states

    wait_for(none, 10, "every ended process to be reaped")


def test_stop_in_the_middle_of_a_stream(checked):
    assert "with status" in checks.stops_in_time(checked, 5)
