"""A KV connector or a Ray backend that cannot work stops the start, before the model is loaded."""

import pytest

from support.launcher import APPTAINER, assert_outcome, machine, start
from vllm_tools.image.start.check_connectors import kv_connectors, ray_backend

NIXL = "--kv-transfer-config.kv_connector=NixlConnector"


@pytest.mark.parametrize(
    ("words", "files", "expected"),
    [
        (NIXL, [], "error: --extra nixl"),
        (NIXL, ["site/nixl.py"], None),
        (NIXL, ["editable/nixl.py"], None),
        (f"{NIXL} --kv-transfer-config.kv_connector_module_path=mine", [], "warning: --extra nixl"),
        (
            "--kv-transfer-config.kv_connector=LMCacheConnectorV1",
            ["site/lmcache.py", "site/opentelemetry_sdk-1.35.0.dist-info/RECORD"],
            "error: set OTEL_PYTHON_LOGGER_PROVIDER",
        ),
    ],
)
def test_a_connector_needs_its_package(tmp_path, monkeypatch, words, files, expected):
    attempt = start(machine(tmp_path, dict.fromkeys(files, "")), words)._replace(site=f"{tmp_path}/site")
    monkeypatch.syspath_prepend(tmp_path / "editable")
    assert_outcome(kv_connectors(attempt), expected)


@pytest.mark.parametrize(
    ("words", "device", "files", "expected"),
    [
        ("--distributed-executor-backend ray", "cpu", [], "error: `vllm-images build --extra ray`"),
        ("-dpb=ray", "cuda", [], "error: `vllm-images build --device cuda --extra ray`"),
        ("--distributed-executor-backend ray", "cpu", ["site/ray.py"], None),
        ("--distributed-executor-backend mp", "cpu", [], None),
    ],
)
def test_the_ray_backend_needs_ray(tmp_path, words, device, files, expected):
    attempt = start(machine(tmp_path, dict.fromkeys(files, "")), words, device=device)
    assert_outcome(ray_backend(attempt._replace(site=f"{tmp_path}/site")), expected)


def test_the_way_to_an_extra_fits_the_device_and_the_host(tmp_path):
    attempt = start(machine(tmp_path, {}), "", device="cuda")._replace(environ=APPTAINER)
    assert attempt.to_get("audio").endswith("--device cuda --extra audio`, and make the SIF from that")
