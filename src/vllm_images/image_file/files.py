"""Gathers the files that an image file names into build contexts in the state folder.

They are kept there, so that a printed command works.
"""

import hashlib
import re
import shutil
import ssl
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from vllm_images import paths, ui
from vllm_images.image_file.model import ImageFile
from vllm_images.network import Network
from vllm_tools.common.wheel.checkout import Checkout
from vllm_tools.common.wheel.tree import listed
from vllm_tools.plan.additions import Local
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.files import read_bytes
from vllm_tools.spec.wheels import file_name, sha256

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?(?:-----END CERTIFICATE-----|\Z)", re.DOTALL)
_LEFTOVERS = (".git", ".venv", ".tox", ".*_cache", "__pycache__", "*.egg-info", "vllm-image.*")


def download(url: str, network: Network, digest: str = "") -> Path:
    """The file at `url`. One whose hash is known is downloaded once."""
    root = paths.state_dir() / "downloads"
    if digest and (cached := root / digest / file_name(url)).is_file() and sha256(cached) == digest:
        return cached
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        draft = network.downloader.save(url, Path(scratch))
        if (found := sha256(draft)) != (digest or found):
            raise ToolError(
                f"{url} is no longer the file that was locked.",
                "If you trust the new file, run `vllm-images lock --upgrade-package NAME` for its package.",
                code="hash-mismatch",
            )
        (root / found).mkdir(exist_ok=True)
        return draft.replace(root / found / draft.name)


def say_left_out(folder: Path, names: list[str]) -> None:
    if names:
        _say_once(f"Left out of {folder}, as private or ignored by git: {listed(sorted(names))}")


@cache
def _say_once(message: str) -> None:
    ui.say(message)


def copy_project(source: Path, target: Path) -> None:
    """Only its source, without what earlier builds have left in it. setuptools would pack stale files from build/."""
    checkout = Checkout(source)
    left_out: list[str] = []
    # An unpacked sdist may need generated files, which its own rules ignore.
    is_foreign = checkout.is_private if (source / "PKG-INFO").exists() else checkout.leaves_out

    def ignored(folder: str, names: list[str]) -> set[str]:
        at_top = {"build", "dist"} if Path(folder) == source else set()
        environments = {name for name in names if Path(folder, name, "pyvenv.cfg").exists()}
        leftovers = shutil.ignore_patterns(*_LEFTOVERS)(folder, names) | at_top | environments
        inside = Path(folder).relative_to(source)
        foreign = {name for name in set(names) - leftovers if is_foreign((inside / name).as_posix())}
        left_out.extend((inside / name).as_posix() for name in foreign)
        return leftovers | foreign

    shutil.copytree(source, target, ignore=ignored, ignore_dangling_symlinks=True)
    say_left_out(source, left_out)


def locate(file: ImageFile, local: Local, network: Network, offline: Path | None) -> Path:
    if "://" not in local.source:
        return file.beside(local.source)
    return offline / "wheels" / local.file if offline else download(local.source, network, local.sha256)


def certificates(file: ImageFile) -> dict[str, bytes]:
    """One file for each certificate, as update-ca-certificates wants them. A private key is never copied."""
    found: dict[str, bytes] = {}
    for path in file.files("certificates"):
        blocks = [
            b"\n".join(map(bytes.strip, block.splitlines())) + b"\n"
            for block in _CERTIFICATE.findall(read_bytes(path, "bad-image-file"))
        ]
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(blocks).decode())
        except (ssl.SSLError, ValueError, TypeError):
            raise file.fault(
                f"{path} holds no certificate in PEM form, or a damaged one",
                "Convert a binary one with: openssl x509 -inform der -in FILE -out FILE.crt",
            ) from None
        found |= {f"certificates/{hashlib.sha256(block).hexdigest()[:16]}.crt": block for block in blocks}
    return found


def context(members: Mapping[str, Path | bytes]) -> Path:
    """A folder with these files and project folders, named for its content."""
    root = paths.state_dir() / "contexts"
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        (draft := Path(scratch, "context")).mkdir()
        for name, member in members.items():
            (draft / name).parent.mkdir(exist_ok=True)
            if isinstance(member, bytes):
                (draft / name).write_bytes(member)
            else:
                (copy_project if member.is_dir() else shutil.copyfile)(member, draft / name)
        listing = [
            (path.relative_to(draft).as_posix(), path.stat().st_mode, sha256(path))
            for path in sorted(draft.rglob("*"))
            if path.is_file()
        ]
        folder = root / hashlib.sha256(repr(listing).encode()).hexdigest()[:16]
        with suppress(OSError):  # It is there already.
            draft.rename(folder)
    return folder
