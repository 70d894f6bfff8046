"""Start-up checks of the optional packages that join servers. vLLM imports them late, or after loading the model."""

import re
from collections.abc import Iterator
from pathlib import Path

from vllm_tools.image.start.check_packages import find_module
from vllm_tools.image.start.findings import Start, problem
from vllm_tools.spec.findings import Finding

# How the names of vLLM's connectors start. In lower case, each is the name of its module and of its extra.
_CONNECTORS = re.compile(r"\b(Nixl|LMCache|Mooncake)\w*Connector")
_BACKENDS = ("distributed-executor-backend", "data-parallel-backend")
LOGGER_VARIABLE, SDK_LOGGER = "OTEL_PYTHON_LOGGER_PROVIDER", "sdk_logger_provider"


def ray_backend(start: Start) -> Iterator[Finding]:
    asking = [name for name in _BACKENDS if start.options.get(name) == "ray"]
    if asking and not find_module("ray", (*start.import_path, start.site)):
        yield problem(
            f"--{asking[0]} ray needs Ray, which this image lacks.",
            f"{start.to_get('ray')}, or use the backend mp, which needs no Ray.",
            fatal=True,
        )


def kv_connectors(start: Start) -> Iterator[Finding]:
    settings = " ".join(
        f"{name} {value}" for name, value in start.options.items() if name.startswith("kv-transfer-config")
    )
    # A connector from the user's own module may only be named like one of vLLM's.
    fatal = not re.search("kv.connector.module.path", settings)
    for name in sorted({found.lower() for found in _CONNECTORS.findall(settings)}):
        if not find_module(name, (*start.import_path, start.site)):
            yield problem(
                f"--kv-transfer-config needs {name}, which this image lacks. vLLM will fail once it has "
                "loaded the model.",
                f"{start.to_get(name, '' if name == 'nixl' else 'cuda')}.",
                fatal,
            )
        elif name == "lmcache":
            yield from _lmcache_logging(start)


def _lmcache_logging(start: Start) -> Iterator[Finding]:
    """LMCache logs through OpenTelemetry, whose 1.35 raises on each record while no provider is set."""
    if not start.environ.get(LOGGER_VARIABLE) and any(Path(start.site).glob("opentelemetry_sdk-1.35.*")):
        yield problem(
            "LMCache will fail with \"'ProxyLogger' object has no attribute 'resource'\", which is a fault of "
            "this image's OpenTelemetry 1.35.",
            f"set {LOGGER_VARIABLE}={SDK_LOGGER}.",
            fatal=True,
        )
