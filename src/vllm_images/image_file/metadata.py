"""What the resolver does not report: a wheel's requirements, and the tools that build a source package."""

import io
import tarfile
import zipfile
from pathlib import Path, PurePosixPath

import httpx
from packaging.requirements import Requirement

from vllm_images.network import Network, explain
from vllm_tools.common.wheel.archive import wheel_requirements
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import parse_toml
from vllm_tools.spec.requirements import Pin

_DEFAULT_BUILD_TOOLS = ["setuptools>=40.8.0"]


class _Remote(io.RawIOBase):
    """A file on a server that answers range requests, so that a large wheel's metadata costs little."""

    def __init__(self, client: httpx.Client, url: str, size: int) -> None:
        self._client, self._url, self._size, self._at = client, url, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if (end := min(self._at + len(buffer), self._size)) <= self._at:
            return 0
        headers = {"Range": f"bytes={self._at}-{end - 1}"}
        data = self._client.get(self._url, headers=headers).raise_for_status().content
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def file_url(network: Network, name: str, version: str, arch: str) -> str:
    """The file on the index that the image would install."""
    return next(iter(network.downloader.candidates(Pin(name, version), arch)), "")


def published_requirements(network: Network, name: str, version: str, arch: str) -> list[Requirement]:
    """Empty for a package that has no wheel."""
    url = file_url(network, name, version, arch).partition("#")[0]
    if not url.endswith(".whl"):
        return []
    try:
        with network.client() as client:
            first = client.get(url, headers={"Range": "bytes=0-0"}).raise_for_status()
            if first.status_code != httpx.codes.PARTIAL_CONTENT:
                return wheel_requirements(io.BytesIO(first.content))
            size = int(first.headers["Content-Range"].rpartition("/")[2])
            return wheel_requirements(io.BufferedReader(_Remote(client, url, size), 1 << 18))
    except httpx.HTTPError as error:
        raise explain(url, error) from error


def _pyproject(source: Path) -> bytes:
    def is_it(name: str) -> bool:
        return PurePosixPath(name).parts[1:] == ("pyproject.toml",)

    if source.is_dir():
        return b"".join(path.read_bytes() for path in source.glob("pyproject.toml"))
    if source.suffix == ".zip":
        with zipfile.ZipFile(source) as archive:
            return b"".join(map(archive.read, filter(is_it, archive.namelist())))
    with tarfile.open(source) as tar:
        return b"".join(
            stream.read() for each in tar if is_it(each.name) and (stream := tar.extractfile(each))
        )


def build_requirements(source: Path) -> list[str]:
    try:
        project = parse_toml(_pyproject(source).decode("utf-8-sig"))
    except ValueError as error:
        raise ToolError(f"{source.name} has a broken pyproject.toml: {error}.", "Correct the file.") from None
    return list(project.get("build-system", {}).get("requires", _DEFAULT_BUILD_TOOLS))
