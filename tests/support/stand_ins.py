"""Tiny locks for both devices, and stand-ins for the wheels that are large or come from upstream's hosts.

None of these wheels can run a model. They have the real ones' names, versions, linked libraries and awkward metadata.
"""

import json
import platform
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from packaging.version import Version

from support import stand_in_server
from support.index import serve_index
from support.shared_objects import shared_object
from support.wheels import make_wheel
from vllm_images.paths import CONTEXT
from vllm_tools.spec.devices import RELEASE, TORCH_FAMILY
from vllm_tools.spec.requirements import read_lock
from vllm_tools.spec.wheels import sha256

REAL_LOCKS = CONTEXT / "requirements" / RELEASE
RAY_EXTRA = "pyasn1"
CUDA_TOOLKIT = (
    "nvidia-cuda-cccl",
    "nvidia-cuda-crt",
    "nvidia-cuda-nvcc",
    "nvidia-cuda-runtime",
    "nvidia-nvvm",
)
# These come from PyPI, at the versions and hashes of the real locks.
FROM_PYPI = {
    "cpu-upstream": {
        "runtime": ("intel-cmplr-lib-ur", "intel-openmp", "oss-harmony", "packaging", "setuptools"),
        "test": ("iniconfig", "triton"),
        "dev": ("cfgv",),
        "extra-ray": (RAY_EXTRA,),
    },
    "cuda": {
        "runtime": (*CUDA_TOOLKIT, "oss-harmony", "packaging", "setuptools"),
        "test": ("iniconfig",),
        "dev": ("cfgv",),
        "extra-ray": (RAY_EXTRA,),
    },
}
X86_ONLY = ("intel-cmplr-lib-ur", "intel-openmp", "triton")
# The first two paths are in the generic wheel too.
TRITON_FILES = {
    "triton/__init__.py": "STAND_IN = True\n",
    "triton/compiler/compiler.py": "# stand-in\n",
    "triton/backends/cpu/driver.py": "# stand-in\n",
}

# As in the real extensions, no run path leads to torch's or NVIDIA's libraries: importing torch loads them first.
# libcuda.so.1 is the driver, which no build has.
_EVERY_EXTENSION_NEEDS = {"libtorch_cpu.so": "torch_cpu", "libstdc++.so.6": "_ZSt9terminatev@GLIBCXX_3.4"}
EXTENSION_NEEDS = {
    "cpu": _EVERY_EXTENSION_NEEDS | {"libnuma.so.1": None},
    "cuda": _EVERY_EXTENSION_NEEDS | {"libcudart.so.13": None, "libcuda.so.1": "cuInit"},
}
EXTENSIONS = {"cpu": ("_C", "_C_AVX2", "_C_AVX512"), "cuda": ("_C_stable_libtorch", "_moe_C_stable_libtorch")}
# vLLM links against torch's own OpenMP library, which some of torch's Arm wheels keep outside the package.
ARM_OPENMP = "libgomp-947d5fa1.so.1"
# Two faults, for stand_in_vllm's `needs`.
MISSING_LIBRARY = {"libabsent.so.1": "absent"}
NEWER_LIBSTDCXX = {"libstdc++.so.6": "_ZSt9terminatev@GLIBCXX_3.4.99"}


@dataclass(frozen=True)
class Machine:
    """The architecture of the stand-ins, and the command that compiles for it."""

    arch: str = "x86_64"
    gcc: tuple = ("gcc",)


X86 = Machine()


def stand_in_triton(folder, version="3.8.1+cpu"):
    """uv takes an installed 3.8.0+cpu for the pinned 3.8.0, so only another version shows what stripping does."""
    return make_wheel(
        folder,
        "triton",
        version,
        TRITON_FILES,
        tag="cp312-abi3-manylinux_2_27_x86_64.manylinux_2_28_x86_64",
        inner_tag="cp312-abi3-manylinux_2_28_x86_64",
        entry_points={"triton.backends": {"cpu": "triton.backends.cpu"}},
    )


def stand_in_vllm(folder, device="cpu", needs=None, machine=X86, version=RELEASE, more_files=None):
    """A vLLM wheel whose command is stand_in_server.py. `needs` adds to what its extensions link against."""
    arch = machine.arch
    linked = EXTENSION_NEEDS[device] | (needs or {}) | ({ARM_OPENMP: None} if arch == "aarch64" else {})
    extension = shared_object("_C.abi3.so", linked, gcc=machine.gcc)
    files = {
        "vllm/__init__.py": "from vllm._version import __version__\n",
        # The official CPU wheel has +cpu in its metadata only.
        "vllm/_version.py": f"__version__ = version = {version!r}\n__version_tuple__ = {Version(version).release}\n",
        "vllm/entrypoints/__init__.py": "",
        "vllm/entrypoints/cli/__init__.py": "",
        "vllm/entrypoints/cli/main.py": Path(stand_in_server.__file__).read_text(),
        **{f"vllm/{name}.abi3.so": extension for name in EXTENSIONS[device]},
        **(more_files or {}),
    }
    torch = _real_pins("cuda" if device == "cuda" else "cpu-upstream")["torch"]
    requires = [f"torch=={torch.version}", "oss-harmony", 'soundfile; extra == "audio"']
    if device == "cpu":
        requires.append(f'triton @ {_real_release()["triton_cpu"]["url"]} ; platform_machine == "x86_64"')
    else:
        files["vllm/third_party/triton_kernels/__init__.py"] = ""
        files["vllm/third_party/triton_kernels/matmul_ogs.py"] = ""
    return make_wheel(
        folder,
        "vllm",
        f"{version}+cpu" if device == "cpu" else version,
        files,
        requires,
        tag=f"cp38-abi3-manylinux_2_{39 if device == 'cpu' else 28}_{arch}",
        inner_tag=f"cp38-abi3-linux_{arch}",
        entry_points={"console_scripts": {"vllm": "vllm.entrypoints.cli.main:main"}},
    )


def _stand_in_torch(folder, name, version, machine):
    # PyPI allows no label in a version, so its wheels name their build only in version.py.
    inner = version if "+" in version else f"{version}+cu130"
    files = {f"{name}/__init__.py": "", f"{name}/version.py": f"__version__ = {inner!r}\n"}
    if name == "torch":
        files["torch/lib/libtorch_cpu.so"] = shared_object("libtorch_cpu.so", None, "torch_cpu", machine.gcc)
        if machine.arch == "aarch64":
            files[f"torch.libs/{ARM_OPENMP}"] = shared_object(ARM_OPENMP, gcc=machine.gcc)
    return make_wheel(folder, name, version, files, tag=f"cp313-cp313-manylinux_2_28_{machine.arch}")


def _real_release():
    return json.loads((REAL_LOCKS / "release.json").read_text())


def _real_pins(variant, lock="runtime", arch="x86_64"):
    return read_lock(REAL_LOCKS / variant / f"{lock}.txt", arch)


def _entry(pin, *more_hashes):
    hashes = (f"    --hash=sha256:{digest}" for digest in (*pin.hashes, *more_hashes))
    return " \\\n".join([f"{pin.name}=={pin.version}", *hashes]) + "\n"


def _write_lock(locks, variant, release, torch_folder, machine):
    """Write one variant's tiny lock, and the torch family that it names."""
    release["left_out"][variant]["pydantic"] = "the tiny lock does not import oss-harmony"
    folder = locks / RELEASE / variant
    folder.mkdir(parents=True)
    (folder.parent / "release.json").write_text(json.dumps(release))
    for lock, names in FROM_PYPI[variant].items():
        real = _real_pins(variant, lock, machine.arch)
        entries = [_entry(real[name]) for name in names if name in real or name not in X86_ONLY]
        if (lock, machine.arch) == ("test", "aarch64"):
            # With no marker, as vLLM's own list has it. Only the Dockerfile's rule then keeps it out.
            entries.append(_entry(_real_pins(variant, lock)["decord"]))
        for name in TORCH_FAMILY if lock == "runtime" else ():
            wheel = _stand_in_torch(torch_folder, name, real[name].version, machine)
            entries.append(_entry(real[name], sha256(wheel)))
        (folder / f"{lock}.txt").write_text("".join(entries))


def _need_x86():
    if platform.machine() != "x86_64":
        pytest.skip("the stand-in wheels are for x86_64")


@dataclass
class TinyCuda:
    locks: Path
    wheelhouse: Path

    @property
    def environment(self):
        return {"VLLM_IMAGES_LOCKS": str(self.locks)}

    @property
    def options(self):
        """For `vllm-images build`."""
        return ["--device", "cuda", "--wheelhouse", str(self.wheelhouse)]


def tiny_cuda(folder, machine=X86):
    """The tiny CUDA lock. NVIDIA's compiler is PyPI's real one; vLLM and torch are in a wheelhouse."""
    _need_x86()
    tiny = TinyCuda(folder / "locks", folder / "wheelhouse")
    _write_lock(tiny.locks, "cuda", _real_release(), tiny.wheelhouse, machine)
    stand_in_vllm(tiny.wheelhouse, "cuda", machine=machine)
    if machine.arch == "aarch64":
        tags = {"tag": "py3-none-manylinux2014_aarch64", "inner_tag": "py3-none-manylinux2014_sbsa"}
        make_wheel(tiny.wheelhouse, "nvidia-cusparselt-cu13", "1", **tags)
    return tiny


@dataclass
class Hosts:
    folder: Path
    locks: Path
    environment: dict
    servers: dict


def _fill_upstream_hosts(folder, locks, machine):
    release = _real_release()
    triton = folder / "github" / urlsplit(release["triton_cpu"]["url"]).path.lstrip("/")
    stand_in_triton(triton.parent, release["triton_cpu"]["version"]).rename(triton)
    release["triton_cpu"]["sha256"] = sha256(triton)
    _write_lock(locks, "cpu-upstream", release, folder / "torch", machine)
    # PyTorch's index has copies of PyPI's packages too, which must not shadow the locked ones.
    version = _real_pins("cpu-upstream")["packaging"].version
    make_wheel(folder / "torch", "packaging", version, {"packaging/__init__.py": "1/0"})
    for arch in ("aarch64", "x86_64"):
        stand_in_vllm(folder / "vllm", machine=replace(machine, arch=arch))


@contextmanager
def upstream_hosts(folder, machine=X86, ports=(0, 0, 0), **server_options):
    """The tiny CPU lock, on loopback servers laid out like the real hosts.

    `server_options` are serve_index's `tls` and `auth`.
    """
    _need_x86()
    locks = folder / "locks"
    if not locks.exists():
        _fill_upstream_hosts(folder, locks, machine)
    layouts = {"torch": ("/whl/cpu", True), "vllm": (f"/{RELEASE}/cpu", False), "github": ("/none", False)}
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(serve_index(folder / name, hashes, prefix, port=port, **server_options))
            for (name, (prefix, hashes)), port in zip(layouts.items(), ports, strict=True)
        }
        environment = {
            "VLLM_IMAGES_LOCKS": str(locks),
            "TORCH_INDEX": str(servers["torch"]),
            "VLLM_INDEX": servers["vllm"].root,
            "GITHUB_MIRROR": servers["github"].root,
            "SOURCES": "upstream",
        }
        yield Hosts(folder, locks, environment, servers)


def stand_in_kernels(folder):
    """A package with which a tiny image passes the doctor: it answers the two probes that run real kernels."""
    code = """
import sys
if any(word.endswith(("probes.vllm_op", "probes.triton_backend")) for word in sys.orig_argv):
    from unittest.mock import MagicMock
    anything = MagicMock(unsafe=True, __spec__=sys.__spec__, __version__="stand-in", backends=["cpu"])
    anything.testing = anything
    anything.linspace().reshape().chunk.return_value = (anything, anything)
    names = "torch triton triton.backends triton.language vllm._custom_ops vllm.triton_utils"
    sys.modules.update(dict.fromkeys(names.split(), anything))
"""
    files = {"stand_in_kernels.py": code, "stand_in_kernels.pth": "import stand_in_kernels\n"}
    return make_wheel(folder, "stand-in-kernels", "1.0", files)
