"""List an image's packages and the bytes that each owns, as one line of JSON.

This runs inside the image, on whatever Python it has (3.8 or newer), with the standard library only.
It reads metadata and file sizes, and imports nothing that is installed there.
"""

from __future__ import annotations

import csv
import hashlib
import json
import os
import re
import sys
from collections import Counter
from contextlib import suppress
from email.message import Message
from email.parser import HeaderParser
from functools import lru_cache
from glob import escape, glob
from typing import Any

NOT_THE_IMAGE = ("proc", "sys", "dev")
BYTECODE = re.compile(r"/__pycache__/([^/.]+)\.[^/]*pyc$")
LOOSE_FOLDER_DEPTH = 3


def read(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()


def headers(text: str) -> Message:
    return HeaderParser().parsestr(text)


def file_sizes(root: str) -> dict[str, int]:
    """Every regular file's size. A file with several hard links is counted once."""
    sizes = {}
    linked = set()
    skipped = {os.path.join(root, name) for name in NOT_THE_IMAGE}
    folders = [root]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and entry.path not in skipped:
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    identity = (status.st_dev, status.st_ino)
                    sizes[entry.path] = 0 if identity in linked else status.st_size
                    if status.st_nlink > 1:
                        linked.add(identity)
    return sizes


def metadata_files(root: str) -> dict[str, int]:
    """Only the files that name the installed Python packages. No folder inside a package is entered."""
    found = []
    for folder, subfolders, _ in os.walk(root):
        if folder.endswith(("/site-packages", "/dist-packages")):
            for pattern in ("*.dist-info/METADATA", "*.egg-info/PKG-INFO", "*.egg-info"):
                found += glob(os.path.join(escape(folder), pattern))
            subfolders.clear()
        elif folder == root:
            subfolders[:] = set(subfolders) - set(NOT_THE_IMAGE)
    return dict.fromkeys(filter(os.path.isfile, found), 0)


@lru_cache(maxsize=None)  # noqa: UP033 (functools.cache needs Python 3.9)
def real_folder(folder: str) -> str:
    return os.path.realpath(folder)


def real_file(path: str) -> str:
    """Resolve the folder only: dpkg may list /lib/x for /usr/lib/x, and a link must not claim its target."""
    folder, name = os.path.split(path)
    return os.path.join(real_folder(folder), name)


def python_licences(metadata: Message) -> list[str]:
    if expression := metadata.get("License-Expression"):
        return [expression]
    field = metadata.get("License", "").strip()
    if 0 < len(field) <= 100 and "\n" not in field and field != "UNKNOWN":  # often it is the whole text
        return [field]
    classifiers = (line for line in metadata.get_all("Classifier", []) if line.startswith("License ::"))
    return sorted({line.split("::")[-1].strip() for line in classifiers} - {"OSI Approved"})


def python_packages(files: dict[str, int], owners: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    is_metadata = re.compile(r"\.dist-info/METADATA$|-packages/[^/]+\.egg-info(/PKG-INFO)?$").search
    packages = []
    # Outer packages first, so that one which bundles another owns its files.
    for path in sorted(filter(is_metadata, files), key=lambda path: (path.count("/"), path)):
        info = path if path.endswith(".egg-info") else os.path.dirname(path)
        location = os.path.dirname(info)
        metadata = headers(read(path))
        package = {
            "kind": "python",
            "name": metadata.get("Name") or os.path.basename(info).split("-")[0] or "unnamed",
            "version": metadata.get("Version", ""),
            "licences": python_licences(metadata),
            "location": location,
            "bundled_in": owners[path]["name"] if path in owners else "",
            "size": 0,
        }
        packages.append(package)
        record = read(f"{info}/RECORD") if f"{info}/RECORD" in files else ""
        with suppress(csv.Error, ValueError):
            for row in filter(None, csv.reader(record.splitlines())):
                owners.setdefault(real_file(os.path.join(location, row[0])), package)
    return packages


def debian_packages(root: str, owners: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    packages = []
    database = os.path.join(root, "var/lib/dpkg")
    for paragraph in read(f"{database}/status").split("\n\n"):
        fields = headers(paragraph)
        if fields.get("Status", "not-installed").endswith(("not-installed", "config-files")):
            continue
        name, arch = fields.get("Package", "unnamed"), fields.get("Architecture", "")
        notice = read(os.path.join(root, "usr/share/doc", name, "copyright"))
        package = {
            "kind": "debian",
            "name": name,
            "version": fields.get("Version", ""),
            "licences": sorted(set(re.findall(r"^License:[ \t]*(\S.*?)[ \t]*$", notice, re.MULTILINE))),
            "arch": arch,
            "source": fields.get("Source", "").split(" ")[0],
            "source_version": fields.get("Source", "").partition(" (")[2].rstrip(")"),
            "size": 0,
        }
        packages.append(package)
        listing = read(f"{database}/info/{name}:{arch}.list") or read(f"{database}/info/{name}.list")
        for path in listing.splitlines():
            owners.setdefault(real_file(os.path.join(root, path.lstrip("/"))), package)
    return packages


def model_folders(root: str) -> dict[str, dict[str, str]]:
    """The build has hashed the weights, so none is read."""
    found = {}
    for folder in ("opt/model",):
        if sums := read(os.path.join(root, folder, "SHA256SUMS")):
            found[f"/{folder}"] = {"sha256": hashlib.sha256(sums.encode()).hexdigest()}
    return found


def collect(root: str, sizes: bool = True) -> dict[str, Any]:
    """The sizes take most of the time."""
    files = file_sizes(root) if sizes else metadata_files(root)
    owners: dict[str, dict[str, Any]] = {}
    packages = python_packages(files, owners) + debian_packages(root, owners)
    loose: Counter[str] = Counter()
    for path, size in files.items():
        # Bytecode is often not listed; it belongs to whoever owns its source.
        if owner := owners.get(path) or owners.get(BYTECODE.sub(r"/\1.py", path)):
            owner["size"] += size
        else:
            folders = path[len(root) :].lstrip("/").split("/")[:-1]
            loose["/" + "/".join(folders[:LOOSE_FOLDER_DEPTH])] += size
    release = dict(
        re.findall(r'^(\w+)="?([^"\n]*)', read(os.path.join(root, "etc/os-release")), re.MULTILINE)
    )
    locks = glob(os.path.join(escape(root), "opt/vllm-images/lock/*.txt"))
    return {
        "packages": packages,
        "loose": loose,
        "distro": release.get("ID", ""),
        "distro_version": release.get("VERSION_ID", ""),
        "locks": {os.path.basename(path)[: -len(".txt")]: read(path) for path in locks},
        "record": read(os.path.join(root, "opt/vllm-images/image.json")),
        "models": model_folders(root),
    }


if __name__ == "__main__":
    print(json.dumps(collect("/", "--no-sizes" not in sys.argv)))
