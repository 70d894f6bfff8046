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
from collections.abc import Iterable, Iterator
from contextlib import suppress
from email.message import Message
from email.parser import HeaderParser
from functools import lru_cache
from glob import escape, glob
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Owners = dict[str, dict[str, Any]]

NOT_THE_IMAGE = ("proc", "sys", "dev")
BYTECODE = re.compile(r"/__pycache__/([^/.]+)\.[^/]*pyc$")
METADATA = re.compile(r"\.dist-info/METADATA$|-packages/[^/]+\.egg-info(/PKG-INFO)?$")
LOOSE_FOLDER_DEPTH = 3
# Licences that their own heading names beyond doubt.
HEADINGS = {
    r"Apache License,? Version 2\.0": "Apache-2.0",
    r"(The )?MIT License": "MIT",
    r"BSD 3-Clause License": "BSD-3-Clause",
    r"BSD 2-Clause License": "BSD-2-Clause",
}


def read(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()


def headers(text: str) -> Message:
    return HeaderParser().parsestr(text)


def regular_files(root: str) -> Iterator[os.DirEntry[str]]:
    skipped = {os.path.join(root, name) for name in NOT_THE_IMAGE}
    folders = [root]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and entry.path not in skipped:
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    yield entry


def file_sizes(root: str) -> dict[str, int]:
    """A file with several hard links is counted once."""
    sizes = {}
    linked = set()
    for entry in regular_files(root):
        status = entry.stat()
        identity = (status.st_dev, status.st_ino)
        sizes[entry.path] = 0 if identity in linked else status.st_size
        if status.st_nlink > 1:
            linked.add(identity)
    return sizes


@lru_cache(maxsize=None)  # noqa: UP033 (functools.cache needs Python 3.9)
def real_folder(folder: str) -> str:
    return os.path.realpath(folder)


def real_file(path: str) -> str:
    """Resolve the folder only: dpkg may list /lib/x for /usr/lib/x, and a link must not claim its target."""
    folder, name = os.path.split(path)
    return os.path.join(real_folder(folder), name)


def claim(owners: Owners, folder: str, names: Iterable[str], package: dict[str, Any], sizes: bool) -> None:
    """Without `sizes` only the metadata's owners are kept, so that memory does not grow with the image."""
    for name in names:
        if sizes or name.endswith(("METADATA", "PKG-INFO", ".egg-info")):
            owners.setdefault(real_file(os.path.join(folder, name)), package)


def headed_licence(text: str) -> str:
    start = " ".join(text[:500].split()).lstrip("# ")
    return next((name for heading, name in HEADINGS.items() if re.match(heading, start, re.IGNORECASE)), "")


def licence_files(folder: str) -> list[str]:
    """A text that has no known heading is pointed to, and not guessed at."""
    paths = glob(f"{escape(folder)}/*") + glob(f"{escape(folder)}/licenses/*")
    named = (path for path in paths if re.match("LICEN[CS]E|COPYING", os.path.basename(path).upper()))
    return sorted({headed_licence(text) or f"See {path}" for path in named if (text := read(path))})


def python_licences(metadata: Message, info: str) -> list[str]:
    if expression := metadata.get("License-Expression"):
        return [expression]
    field = metadata.get("License", "").strip().replace("UNKNOWN", "")
    if 0 < len(field) <= 100 and "\n" not in field:  # often it is the whole text
        return [field]
    classifiers = (line for line in metadata.get_all("Classifier", []) if line.startswith("License ::"))
    if named := sorted({line.split("::")[-1].strip() for line in classifiers} - {"OSI Approved"}):
        return named
    if known := headed_licence(field):
        return [known]
    return licence_files(info) or ([f"See {info}"] if field or metadata.get("License-File") else [])


def python_packages(files: dict[str, int], owners: Owners, sizes: bool) -> list[dict[str, Any]]:
    packages = []
    # Outer packages first, so that one which bundles another owns its files.
    for path in sorted(filter(METADATA.search, files), key=lambda path: (path.count("/"), path)):
        info = path if path.endswith(".egg-info") else os.path.dirname(path)
        location = os.path.dirname(info)
        metadata = headers(read(path))
        owner = owners.get(path, {})
        package = {
            "kind": "python",
            "name": metadata.get("Name") or os.path.basename(info).split("-")[0] or "unnamed",
            "version": metadata.get("Version", ""),
            "licences": python_licences(metadata, info),
            "location": location,
            "bundled_in": owner.get("name", ""),
            "from_debian": owner.get("kind") == "debian",
            "from_file": '"file:' in read(f"{info}/direct_url.json"),
            "private": any(line.startswith("Private ::") for line in metadata.get_all("Classifier", [])),
            "sboms": {os.path.basename(each): read(each) for each in sorted(glob(f"{escape(info)}/sboms/*"))},
            "size": 0,
        }
        packages.append(package)
        with suppress(csv.Error, ValueError):
            rows = filter(None, csv.reader(read(f"{info}/RECORD").splitlines()))
            claim(owners, location, (row[0] for row in rows), package, sizes)
    return packages


def debian_licences(path: str) -> list[str]:
    """A copyright file in free form may have more licences than those that it takes from common-licenses."""
    notice = read(path)
    if named := re.findall(r"^License:[ \t]*(\S.*?)[ \t]*$", notice, re.MULTILINE):
        return sorted(set(named))
    common = re.findall(r"/usr/share/common-licenses/([\w.-]*\w)", notice)
    return [*sorted(set(common)), f"See {path}"] if notice else []


def debian_packages(root: str, owners: Owners, sizes: bool) -> list[dict[str, Any]]:
    packages = []
    database = os.path.join(root, "var/lib/dpkg")
    for paragraph in read(f"{database}/status").split("\n\n"):
        fields = headers(paragraph)
        if fields.get("Status", "not-installed").endswith(("not-installed", "config-files")):
            continue
        name, arch = fields.get("Package", "unnamed"), fields.get("Architecture", "")
        package = {
            "kind": "debian",
            "name": name,
            "version": fields.get("Version", ""),
            "licences": debian_licences(os.path.join(root, "usr/share/doc", name, "copyright")),
            "arch": arch,
            "source": fields.get("Source", "").split(" ")[0],
            "source_version": fields.get("Source", "").partition(" (")[2].rstrip(")"),
            "size": 0,
        }
        packages.append(package)
        listing = read(f"{database}/info/{name}:{arch}.list") or read(f"{database}/info/{name}.list")
        claim(owners, root, (path.lstrip("/") for path in listing.splitlines()), package, sizes)
    return packages


def file_hash(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def model_folders(root: str) -> dict[str, dict[str, Any]]:
    """The build has hashed the weights, so none is read."""
    folders = [os.path.join(root, "opt/model"), *glob(os.path.join(escape(root), "opt/adapters/*"))]
    return {
        folder: {"sha256": digest, "licences": licence_files(folder)}
        for folder in folders
        if (digest := file_hash(f"{folder}/SHA256SUMS"))
    }


def collect(root: str, sizes: bool = True) -> dict[str, Any]:
    """The sizes take most of the time."""
    files = file_sizes(root) if sizes else {e.path: 0 for e in regular_files(root) if METADATA.search(e.path)}
    owners: Owners = {}
    packages = debian_packages(root, owners, sizes) + python_packages(files, owners, sizes)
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
        "plan": read(os.path.join(root, "opt/vllm-images/plan.json")),
        "uv": file_hash(os.path.join(root, "usr/local/bin/uv")),
        "models": model_folders(root),
        "adapters": read(os.path.join(root, "opt/adapters/adapters.json")),
    }


if __name__ == "__main__":
    print(json.dumps(collect("/", "--no-sizes" not in sys.argv)))
