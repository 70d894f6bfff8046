"""vLLM's own files on the package index: listing them, and downloading a release's sdist."""

import difflib
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_sdist_filename
from packaging.version import Version

from vllm_images.image_file.files import download
from vllm_images.network import Network
from vllm_tools.common.download import offered_hashes
from vllm_tools.spec.errors import ToolError

from .tree import Tree


@dataclass(frozen=True)
class File:
    filename: str
    url: str
    sha256: str | None


class Index:
    def __init__(self, network: Network) -> None:
        self._network, downloader = network, network.downloader
        self._url = f"{downloader.index}/vllm/"
        listed = downloader.files("vllm").items()
        self._files = [File(name, url, offered_hashes(url).get("sha256")) for name, url in listed]
        self._sdists: dict[Version, File] = {}
        for file in self._files:
            try:
                self._sdists[parse_sdist_filename(file.filename)[1]] = file
            except ValueError:
                continue

    def releases(self) -> list[str]:
        """Every release that has an sdist, oldest first."""
        return [str(version) for version in sorted(self._sdists)]

    def sdist(self, release: str) -> File:
        known = self.releases()
        if release in known:
            return self._hashed(self._sdists[Version(release)])
        if not known:
            raise ToolError(f"{self._url} lists no vLLM sdist.", "Point PYPI_INDEX at a mirror of PyPI.")
        near = sorted({*difflib.get_close_matches(release, known), known[-1]}, key=Version)
        raise ToolError(
            f"The package index has no vLLM release {release!r}.",
            f"Name one that exists, such as {', '.join(near)}.",
        )

    def wheel(self, release: str, arch: str) -> File | None:
        for file in sorted(self._files, key=lambda file: file.filename):
            name = file.filename
            if name.startswith(f"vllm-{release}-") and "manylinux" in name and name.endswith(f"_{arch}.whl"):
                return self._hashed(file)
        return None

    def download(self, file: File) -> Path:
        """The file in the state folder, checked against the index's hash on every use."""
        return download(file.url, self._network, file.sha256 or "")

    def tree(self, release: str, source: Path | None = None) -> Tree:
        """The release's requirements, with those of the checkout in `source` laid over them."""
        overlay = Tree.from_folder(source).files if source else {}
        return Tree(Tree.from_sdist(self.download(self.sdist(release))).files | overlay)

    def _hashed(self, file: File) -> File:
        if file.sha256 is None:
            raise ToolError(
                f"{self._url} gives no sha256 for {file.filename}.",
                "Point PYPI_INDEX at an index that publishes hashes.",
            )
        return file
