"""Installs FlashInfer's prebuilt kernels from their own index, where no hash is known beforehand, and records them."""

import importlib.metadata
import os
import tempfile
import zipfile
from email.parser import BytesHeaderParser
from pathlib import Path

from vllm_tools import errors
from vllm_tools.build import index, network
from vllm_tools.build.install import precompiled, uv_install, write_lock


def _download(index_url: str, project: str, version: str, folder: Path) -> Path:
    files = index.list_files(index_url, project)
    endings = ("-any.whl", f"_{os.uname().machine}.whl")
    for name, url in files.items():
        if f"-{version}-" in name and name.endswith(endings):
            return index.download(url, folder, None)
    raise errors.ToolError(
        f"{index_url} has no wheel of {project} {version}", "check FLASHINFER_INDEX", code="file-missing"
    )


def _providers(wheel: Path) -> list[str]:
    """flashinfer-jit-cache holds no kernels: it names one package of the same version for each GPU generation."""
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(
            next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        )
    required = BytesHeaderParser().parsebytes(metadata).get_all("Requires-Dist", [])
    return [
        line.partition("==")[0].strip(" (") for line in required if line.startswith("flashinfer-jit-cache-")
    ]


def main() -> None:
    network.configure()
    host = os.environ["FLASHINFER_INDEX"].rstrip("/")
    version = importlib.metadata.version("flashinfer-python")
    cuda = "cu" + "".join(importlib.metadata.version("nvidia-cuda-runtime").split(".")[:2])
    with tempfile.TemporaryDirectory() as scratch, precompiled():
        folder = Path(scratch)
        wheels = [_download(host, "flashinfer-cubin", version, folder)]
        wheels.append(_download(f"{host}/{cuda}", "flashinfer-jit-cache", f"{version}+{cuda}", folder))
        wheels += [
            _download(f"{host}/{cuda}", name, f"{version}+{cuda}", folder) for name in _providers(wheels[1])
        ]
        uv_install("--no-index", *wheels)
        lines = [
            "{}=={} --hash=sha256:{}".format(*wheel.name.split("-")[:2], index.sha256(wheel))
            for wheel in wheels
        ]
    write_lock("flashinfer-kernels", ["# Hashed during the build: these are in no lock.", *lines])


if __name__ == "__main__":
    errors.run(main)
