"""A miniature vLLM sdist and its dependencies, with the awkward traits of the real ones."""

import io
import shutil
import tarfile
from contextlib import contextmanager

import pytest

from support.index import serve_index
from support.wheels import make_wheel
from vllm_images import paths
from vllm_images.network import Network

RELEASE = "1.0.0"
FAMILY = ("torch", "torchaudio", "torchcodec", "torchvision")
CPU_HASH = "c" * 64
TRITON_URL = "https://example.com/triton-3.8.0+cpu-cp312-abi3-manylinux_2_28_x86_64.whl"
EXTRAS = '{"audio": ["codec[audio]"], "bench": ["plots"], "runai": [], "other": computed()}'


def cpu_lock(hashed=True):
    tail = f" \\\n    --hash=sha256:{CPU_HASH}" if hashed else ""
    return "".join(f"{name}==2.0+cpu{tail}\n" for name in FAMILY)


def platform(reaction):
    return f"if arch() == CpuArchEnum.X86 and not HAS_TRITON:\n    {reaction}\n"


FILES = {
    "setup.py": f"setup(extras_require={EXTRAS})",
    "vllm/platforms/cpu.py": platform("raise RuntimeError"),
    "requirements/common.txt": "codec  # a comment\ngrammar\nweb < 4\ntorchaudio\ntorchcodec\ntorchvision\n",
    "requirements/cuda.txt": "--extra-index-url https://example.com/\n-r common.txt\ntorch==2.0\n",
    "requirements/cpu.txt": (
        '-r common.txt\ntorch==2.0+cpu\nopenmp; platform_machine == "x86_64"\n'
        f'triton @ {TRITON_URL} ; platform_machine == "x86_64"\n'
    ),
    "requirements/test/cuda.in": "-r ../common.txt\nevals\nplots\nscience\nweb != 3\nwords\n",
    "requirements/test/cuda.txt": "codec==1\nscience==1\nweb==9\ntorch==2.0+cu130\n",
    "requirements/test/cpu.txt": cpu_lock(),
}


def make_sdist(folder, name, version, files=None):
    stem = f"{name}-{version}"
    files = {"PKG-INFO": f"Metadata-Version: 2.4\nName: {name}\nVersion: {version}\n", **(files or {})}
    files.setdefault("pyproject.toml", f'[project]\nname = "{name}"\nversion = "{version}"\n')
    with tarfile.open(folder / f"{stem}.tar.gz", "w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{stem}/{path}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))


def populate(folder):
    """vLLM 1.0.0 gives no +cpu hashes and only warns without Triton; 1.1.0 gives them and raises."""
    older = {
        "requirements/test/cpu.txt": cpu_lock(hashed=False),
        "vllm/platforms/cpu.py": platform("logger.warning()"),
    }
    make_sdist(folder, "vllm", "1.0.0", FILES | older)
    make_sdist(folder, "vllm", "1.1.0", FILES)
    make_wheel(folder, "vllm", "1.0.0", tag="cp38-abi3-manylinux_2_28_x86_64")
    make_wheel(folder, "torch", "2.0", requires=["nvidia-blas", "triton"])
    for name in FAMILY[1:]:
        make_wheel(folder, name, "2.0", requires=["torch"])
    make_wheel(folder, "torchcodec", "3.0")
    make_wheel(folder, "grammar", "1", requires=['triton; platform_machine == "x86_64"'])
    make_wheel(folder, "evals", "1", requires=["openai-harmony", "decord"])
    make_wheel(folder, "decord", "1", tag="py3-none-manylinux_2_28_x86_64")
    for version in "12":
        make_wheel(folder, "codec", version, requires=['sound; extra == "audio"'])
    for version in "1234":
        make_wheel(folder, "web", version)
    make_wheel(folder, "opencv-python-headless", "5.1")
    plain = "cuda-toolkit nvidia-blas openai-harmony openmp plots pre-commit ray sound triton wheel"
    for name in plain.split():
        make_wheel(folder, name, "1")
    make_sdist(folder, "words", "1")
    make_sdist(folder, "science", "1")
    make_sdist(folder, "science", "2")
    for tag in (
        "cp313-cp313-manylinux_2_28_x86_64",
        "cp313-cp313-manylinux_2_28_aarch64",
        "cp313-cp313-win_amd64",
        "cp312-cp312-manylinux_2_28_x86_64",
    ):
        make_wheel(folder, "science", "2", tag=tag)


@contextmanager
def pointed_at(root):
    """A command whose index, with a login, serves root/index, and whose folders are all under `root`."""
    with serve_index(root / "index", auth=("user", "secret")) as url, pytest.MonkeyPatch.context() as patch:
        network = Network(pypi_index=url, logins={"127.0.0.1": ("user", "secret")})
        for module in ("lock", "image_file.lock", "image_file.apply"):
            patch.setattr(f"vllm_images.{module}.host_network", lambda: network)
        # The miniature's first lock must not start from the real releases' pins and hashes.
        real = {folder.name for folder in (paths.CONTEXT / "requirements").iterdir()}
        patch.setattr(paths, "locked_releases", lambda every=paths.locked_releases: sorted({*every()} - real))
        patch.setenv("TEST_INDEX_ROOT", url.root)
        patch.setenv("VLLM_IMAGES_LOCKS", str(root / "my locks"))
        patch.setenv("VLLM_IMAGES_STATE", str(root / "state"))
        patch.setenv("UV_CACHE_DIR", str(root / "uv"))
        patch.setenv("UV_RESOLUTION", "lowest")
        yield root / "my locks" / RELEASE


@contextmanager
def pointed_at_a_copy(locks, root):
    """The same for a copy, in `root`, of the index and of the locks that an earlier `pointed_at` gave."""
    for name in ("index", "my locks"):
        shutil.copytree(locks.parents[1] / name, root / name)
    with pointed_at(root) as copy:
        yield copy
