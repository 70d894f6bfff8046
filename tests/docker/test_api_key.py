"""The key on each way to start a server, and in the manifests' proxy. test_serving.py has a real server's routes."""

import pytest

from support import manifests
from support.launcher import API_SERVER, received, stand_in_image
from vllm_tools.image.start.api_key import MIDDLEWARE
from vllm_tools.image.start.main import REFUSED

KEY = {"VLLM_API_KEY": "s3cret", "SKIP_STARTUP_CHECKS": "1"}
# Stands in for the proxy's clients and for the two servers. It prints each status, and each key that is passed on.
ASK_THE_PROXY = """
import httpx, uvicorn
from starlette.testclient import TestClient

async def answer(_, request):
    print(request.headers["Authorization"])
    return httpx.Response(200, json={})

def ask(app, **_):
    with TestClient(app) as client:
        print(client.get("/health").status_code)
        for key in ("wrong", "s3cret"):
            headers = {"Authorization": f"Bearer {key}"}
            print(client.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code)

httpx.AsyncHTTPTransport.handle_async_request = answer
uvicorn.run = ask
"""


@pytest.fixture(scope="module")
def stand_in(session_containers, image):
    return stand_in_image(session_containers, image)


@pytest.mark.parametrize(
    "entrypoint",
    [
        ["vllm-entrypoint"],
        ["vllm", "serve"],
        ["/opt/venv/bin/vllm", "serve"],
        ["python3", "-I", "-m", API_SERVER],
        ["vllm", "launch", "render"],
    ],
    ids=" ".join,
)
def test_each_way_to_start_gets_the_middleware_once(containers, stand_in, entrypoint):
    result = containers.run(stand_in, ["--model=a/b"], entrypoint=entrypoint, environment=KEY)
    assert received(result)["arguments"][-2:] == ["--model=a/b", MIDDLEWARE]


def test_skipping_the_checks_does_not_lift_a_refusal(containers, stand_in):
    result = containers.run(stand_in, ["a/b", "--grpc"], environment=KEY)
    assert result.code == REFUSED
    assert "gRPC server checks no API key" in result.output
    assert "s3cret" not in result.output


@pytest.mark.cpu
def test_the_proxy_checks_the_key_and_passes_it_on(containers, image):
    (proxy,) = manifests.pod("disaggregated.yaml:vllm-proxy")["containers"]
    *python, script = proxy["command"]
    result = containers.run(
        image,
        proxy["args"],
        entrypoint=[*python, ASK_THE_PROXY + script],
        working_dir=proxy["workingDir"],
        environment=KEY,
        network_mode="none",
    )
    assert result.stdout.splitlines() == ["200", "401", "Bearer s3cret", "Bearer s3cret", "200"], (
        result.output
    )
