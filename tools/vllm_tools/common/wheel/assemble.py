"""Makes the vLLM wheel to install.

It is the downloaded wheel itself, unless kernels were compiled or the source was changed. Then it is a new one:
a compiled CPU wheel takes its metadata and its Rust binary from PyPI's wheel of the release, and nothing else.
A CUDA wheel keeps all that was neither changed nor compiled.
"""

import json
import re
import shutil
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from vllm_tools.common.wheel import tree
from vllm_tools.common.wheel.archive import requires_dist, write_wheel
from vllm_tools.common.wheel.requirements import link_to_torch, source_requirements

DOWNLOAD = Path("/download")
KERNELS = Path("/kernels")
SOURCE = Path("/source")
COMPILED_TAG = "cp311-abi3-linux_x86_64"


def new_metadata(metadata: bytes, version: str, requirements: list[Requirement]) -> bytes:
    head, _, description = metadata.decode().partition("\n\n")
    extras = [each for each in requires_dist(metadata) if "extra ==" in str(each.marker)]
    lines = [line for line in head.splitlines() if not line.startswith("Requires-Dist:")]
    lines = [f"Version: {version}" if line.startswith("Version:") else line for line in lines]
    lines += [f"Requires-Dist: {each}" for each in (*requirements, *extras)]
    return ("\n".join(lines) + f"\n\n{description}").encode()


def _version_module(version: str) -> bytes:
    """vLLM picks its platform by the `cpu` in this version."""
    parsed = Version(version)
    return (
        f"__version__ = version = {version!r}\n"
        f"__version_tuple__ = version_tuple = {(*parsed.release, parsed.local)!r}\n"
        "__commit_id__ = commit_id = None\n"
    ).encode()


def assemble(plan: Mapping[str, Any], folder: Path) -> None:
    download = next(DOWNLOAD.glob("*.whl"))
    changes = json.loads((SOURCE / "changes.json").read_text())
    source = SOURCE / "tree"
    if plan["kernels"] == "prebuilt" and changes is None:
        shutil.copy(download, folder)
        return

    archive = zipfile.ZipFile(download)
    members: dict[str, Callable[[], bytes]] = {
        name: partial(archive.read, name) for name in archive.namelist() if not name.endswith("/")
    }
    filename = download.name
    version = filename.split("-")[1]
    dist_info = next(name for name in members if re.fullmatch(r"[^/]+\.dist-info/WHEEL", name)).partition(
        "/"
    )[0]
    requirements = source_requirements(source, plan["device"])
    if plan["device"] == "cpu":
        requirements = link_to_torch(requirements, plan["runtime"]["torch"])

    if (plan["device"], plan["kernels"]) == ("cpu", "compiled"):
        version += "+cpu"
        old, dist_info = dist_info, f"vllm-{version}.dist-info"
        kept = (f"{old}/", "vllm/vllm-rs", "vllm/_rust_")
        members = {
            name.replace(old, dist_info): read for name, read in members.items() if name.startswith(kept)
        }
        members |= {name: (source / name).read_bytes for name in tree.files_under(source, ["vllm"])}
        members["vllm/_version.py"] = partial(_version_module, version)
    else:
        for name in changes or ():
            members.pop(name, None)
            if (source / name).is_file():
                members[name] = (source / name).read_bytes
    if plan["kernels"] != "prebuilt":
        members |= {
            str(path.relative_to(KERNELS)): path.read_bytes for path in KERNELS.rglob("*") if path.is_file()
        }
        # What was compiled here needs this Debian's C library, so the wheel is no longer a manylinux one.
        tag = COMPILED_TAG.replace("x86_64", plan["arch"])
        filename = f"vllm-{version}-{tag}.whl"
        members[f"{dist_info}/WHEEL"] = (
            f"Wheel-Version: 1.0\nGenerator: vllm-images\nRoot-Is-Purelib: false\nTag: {tag}\n".encode
        )

    metadata = new_metadata(members[f"{dist_info}/METADATA"](), version, requirements)
    members[f"{dist_info}/METADATA"] = lambda: metadata
    write_wheel(folder / filename, dist_info, members)
