"""A digest of the code that a Python process can import. Only names and contents count, never times or owners.

Reading every file takes seconds, so a build records each folder's digest: python -m vllm_tools.image.start.code_key
A start then reads only the folders that a later layer, the container or a mount has touched.
"""

import glob
import hashlib
import json
import os
import sys
import sysconfig
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import unquote

from vllm_tools.image.start.caches import CACHE
from vllm_tools.image.start.commands import TOOLS
from vllm_tools.image.start.system import EXAMPLES, SITE, VENV, System, within

# Its name sorts before the packages, so a copy of the whole environment makes them newer than this file.
RECORD = f"{VENV}/.code-digests.json"
# It lists Debian's packages, among them Python and the compiler.
_DEBIAN = "/var/lib/dpkg/status"
# Whether these are on the import path depends only on how the server was started.
_NOT_CODE = (TOOLS, f"{VENV}/bin", EXAMPLES, CACHE, "/dev", "/proc", "/sys")
# A library's build ID is in its first bytes. A larger file of another kind is data, such as weights.
_HEAD, _LARGEST = 1 << 16, 1 << 24
# Outside a package, the search ends after this many levels with no module, so a folder of data costs little.
_EMPTY_LEVELS = 2


def _digest(parts: Iterable[str]) -> str:
    """Empty for no parts, so that a folder with no code changes nothing."""
    text = "\0".join(parts)
    return text and hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def file_digest(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            size, head = os.fstat(file.fileno()).st_size, file.read(_HEAD)
            rest = file.read() if _HEAD < size <= _LARGEST and not head.startswith(b"\x7fELF") else b""
    except OSError:
        return ""  # Python cannot read it either.
    return f"{size}-{zlib.crc32(rest, zlib.crc32(head))}"


class _Reader:
    def __init__(self, system: System) -> None:
        self.found: dict[str, str] = {}
        self.recorded: dict[str, str] = {}
        self.recorded_at = 0
        self.mounts = tuple(f"{mount}/" for mount in system.mount_points())
        self.listed_mounts = "\0".join(("", *self.mounts))
        with suppress(OSError, ValueError), open(RECORD, "rb") as file:
            # Without layers, as in an unpacked image, a folder shows no sign of an edit further down.
            if os.stat(SITE).st_nlink == 1:
                self.recorded, self.recorded_at = json.load(file), os.fstat(file.fileno()).st_ctime_ns

    def _untouched(self, folder: str) -> bool:
        """A layer that changes a file also has each folder above that file.

        OverlayFS reports one link for a folder that is in several layers. One that a later layer has replaced
        is newer than the record, by the time that the kernel sets and no build can rewrite.
        """
        if f"{folder}/".startswith(self.mounts) or f"\0{folder}/" in self.listed_mounts:
            return False
        status = os.stat(folder)
        return status.st_nlink > 1 and status.st_ctime_ns < self.recorded_at

    def folder(self, path: str, whole: bool, levels: int = _EMPTY_LEVELS, above: tuple[str, ...] = ()) -> str:
        """Every file of a package counts. Elsewhere only modules do, since logs and data may lie beside them."""
        try:
            if path in self.recorded and self._untouched(path):
                return self.recorded[path]
            entries = {entry.name: entry for entry in os.scandir(path)}
        except OSError:
            return ""
        whole = whole or "__init__.py" in entries or path.endswith((".dist-info", ".egg-info"))
        modules = {name for name in entries if name.endswith((".py", ".pyc", ".so"))}
        levels = _EMPTY_LEVELS if whole or modules else levels - 1
        above, parts = (*above, path), []
        for name, entry in sorted(entries.items()):
            digest = ""
            with suppress(OSError):  # A link may be part of a loop, or lead where this user cannot go.
                if entry.is_file() and (whole or name in modules):
                    digest = file_digest(entry.path)
                elif entry.is_dir() and levels >= 0 and _may_hold_code(name, whole):
                    real = os.path.realpath(entry) if entry.is_symlink() else entry.path
                    digest = "" if real in (*above, *_NOT_CODE) else self.folder(real, whole, levels, above)
            if digest:
                parts.append(f"{name}/{digest}")
        digest = _digest(parts)
        if whole:
            self.found[path] = digest
        return digest

    def key(self, path: Sequence[str]) -> str:
        digests = []
        for root in dict.fromkeys(map(os.path.realpath, [*path, *_editable_projects(path), _DEBIAN])):
            if os.path.isfile(root):
                digests.append(file_digest(root))
            elif root not in _NOT_CODE:
                digests.append(self.folder(root, root == SITE or within(root, sysconfig.get_path("stdlib"))))
        return _digest(filter(None, digests))


def _may_hold_code(name: str, whole: bool) -> bool:
    importable = name.isidentifier() or name.endswith((".dist-info", ".egg-info"))
    return name != "__pycache__" and not name.startswith(".") and (whole or importable)


def _editable_projects(folders: Iterable[str]) -> Iterable[str]:
    """An editable install may be found by an import hook, and so be on no import path."""
    patterns = (f"{glob.escape(folder)}/*.dist-info/direct_url.json" for folder in folders)
    for path in sorted(path for pattern in patterns for path in glob.glob(pattern)):
        with suppress(OSError, ValueError, KeyError), open(path, "rb") as file:
            origin = json.load(file)
            if origin["dir_info"]["editable"]:
                yield unquote(origin["url"].removeprefix("file://"))


def compute(path: Sequence[str], system: System, program: str = "") -> str:
    """The key for this import path. `program` is code that is in no file, as with `python -c`."""
    return _digest([_Reader(system).key(path), program])


def record(path: Sequence[str], system: System) -> None:
    reader = _Reader(system)
    reader.recorded = {}
    reader.key(path)
    with open(RECORD, "w") as file:
        json.dump(reader.found, file, sort_keys=True, separators=(",", ":"))


if __name__ == "__main__":
    record(sys.path, System())
