"""Stand-ins for the upstream CPU wheels, on loopback servers laid out like the real hosts, and a tiny lock of them.

None of these wheels can run a model. They have the real ones' names, versions and awkward metadata.
"""

import json
import platform
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.index import serve_index
from support.wheels import make_wheel
from vllm_images.paths import CONTEXT
from vllm_tools.build.index import sha256
from vllm_tools.plan.pins import read_lock

RELEASE = "0.35.0"
REAL_LOCKS = CONTEXT / "requirements" / RELEASE
TORCH_FAMILY = ("torch", "torchaudio", "torchcodec", "torchvision")
# These come from PyPI, at the versions and hashes of the real locks.
FROM_PYPI = {
    "runtime": ("intel-cmplr-lib-ur", "intel-openmp", "oss-harmony", "packaging", "setuptools"),
    "test": ("iniconfig", "triton"),
    "dev": ("cfgv",),
}
# The first two paths are in the generic wheel too.
TRITON_FILES = {
    "triton/__init__.py": "STAND_IN = True\n",
    "triton/_C/libtriton.so": "a stand-in, not a library\n",
    "triton/backends/cpu/driver.py": "# stand-in\n",
}


def stand_in_triton(folder, version="3.8.1+cpu"):
    """uv takes an installed 3.8.0+cpu for the pinned 3.8.0, so only another version shows what stripping does."""
    return make_wheel(folder, "triton", version, TRITON_FILES, tag="cp312-abi3-manylinux_2_28_x86_64")


@dataclass
class Hosts:
    folder: Path
    locks: Path
    environment: dict
    servers: dict


def _entry(name, version, hashes):
    return " \\\n".join([f"{name}=={version}", *(f"    --hash=sha256:{digest}" for digest in hashes)]) + "\n"


def _make_wheels(folder, real, release):
    entries = []
    for name in TORCH_FAMILY:
        version = real[name].version
        files = {f"{name}/__init__.py": "", f"{name}/version.py": f"__version__ = {version!r}\n"}
        wheel = make_wheel(folder / "torch", name, version, files, tag="cp313-cp313-manylinux_2_28_x86_64")
        entries.append(_entry(name, version, [*real[name].hashes, sha256(wheel)]))
    # PyTorch's index has copies of PyPI's packages too, which must not shadow the locked ones.
    make_wheel(folder / "torch", "packaging", real["packaging"].version, {"packaging/__init__.py": "1/0"})

    triton = folder / "github" / urlsplit(release["triton_cpu"]["url"]).path.lstrip("/")
    stand_in_triton(triton.parent, release["triton_cpu"]["version"]).rename(triton)
    requires = [f"torch=={real['torch'].version}", "oss-harmony", f"triton @ {release['triton_cpu']['url']}"]
    files = {"vllm/__init__.py": "def main():\n    print('stand-in vLLM')\n", "vllm/_C.abi3.so": b"\x7fELF"}
    for arch in ("aarch64", "x86_64"):
        make_wheel(
            folder / "vllm",
            "vllm",
            f"{RELEASE}+cpu",
            files,
            requires,
            tag=f"cp38-abi3-manylinux_2_39_{arch}",
            inner_tag=f"cp38-abi3-linux_{arch}",
            entry_points={"console_scripts": {"vllm": "vllm:main"}},
        )
    return entries, sha256(triton)


def _write_locks(folder, locks):
    release = json.loads((REAL_LOCKS / "release.json").read_text())
    real = {}
    for name in FROM_PYPI:
        real |= read_lock(REAL_LOCKS / "cpu-upstream" / f"{name}.txt", "x86_64")
    torch_entries, release["triton_cpu"]["sha256"] = _make_wheels(folder, real, release)
    release["left_out"]["cpu-upstream"]["pydantic"] = "the tiny lock does not import oss-harmony"
    row = locks / RELEASE / "cpu-upstream"
    row.mkdir(parents=True)
    (row.parent / "release.json").write_text(json.dumps(release))
    for lock, names in FROM_PYPI.items():
        entries = [_entry(name, real[name].version, real[name].hashes) for name in names]
        (row / f"{lock}.txt").write_text("".join(entries + torch_entries * (lock == "runtime")))


@contextmanager
def upstream_hosts(folder, **server_options):
    """`server_options` are serve_index's `tls` and `auth`."""
    if platform.machine() != "x86_64":
        pytest.skip("the stand-in wheels are for x86_64")
    locks = folder / "locks"
    if not locks.exists():
        _write_locks(folder, locks)
    layouts = {"torch": ("/whl/cpu", True), "vllm": (f"/{RELEASE}/cpu", False), "github": ("/none", False)}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(serve_index(folder / name, hashes, prefix, **server_options))
            for name, (prefix, hashes) in layouts.items()
        }
        environment = {
            "VLLM_IMAGES_LOCKS": str(locks),
            "TORCH_INDEX": str(servers["torch"]),
            "VLLM_INDEX": servers["vllm"].root,
            "GITHUB_MIRROR": servers["github"].root,
            "SOURCES": "upstream",
        }
        yield Hosts(folder, locks, environment, servers)
