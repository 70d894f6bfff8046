"""pip, uv and vllm-add in an image whose cuBLAS and NCCL are newer than torch pins."""

import pytest

from support.guarded import GuardedRoot, make_wheels
from support.index import serve_index
from vllm_tools.image.install.add.install import Request, add
from vllm_tools.image.install.guard import Target
from vllm_tools.spec.errors import ToolError

LIBRARIES = {"nvidia-cublas": "13.8.2.12", "nvidia-nccl-cu13": "2.31.2"}
INSTALLED = {
    "vllm==1.0": ["torch==2.0"],
    "torch==2.0": ["cuda-toolkit[cublas]==13.0", "nvidia-nccl-cu13==2.30.7"],
    "cuda-toolkit==13.0": ['nvidia-cublas==13.1.1.3.*; extra == "cublas"'],
    **{f"{name}=={version}": [] for name, version in LIBRARIES.items()},
}
ON_THE_INDEX = INSTALLED | {
    "nvidia-cublas==13.1.1.3": [],
    "nvidia-nccl-cu13==2.30.7": [],
    "nvidia-nccl-cu13==2.32.3": [],
    "plugin==1.0": ["torch", "cuda-toolkit[cublas]"],
    "experts==1.0": ["nvidia-nccl-cu13>=2.32"],
}
each_installer = pytest.mark.parametrize("installer", ["pip install", "uv pip install"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    make_wheels(folder := tmp_path_factory.mktemp("index"), ON_THE_INDEX)
    with serve_index(folder) as url:
        yield GuardedRoot(tmp_path_factory.mktemp("image"), url)


@pytest.fixture
def image(root):
    yield root.reset(INSTALLED, "cuda")
    assert LIBRARIES.items() <= root.versions().items()


@each_installer
def test_a_file_that_was_compiled_for_this_torch_installs(image, installer):
    (image.root / "compiled.txt").write_text("plugin==1.0\ntorch==2.0\nnvidia-cublas==13.1.1.3\n")
    result = image.run(*installer.split(), "-r", "compiled.txt")
    assert result.returncode == 0, result.stderr
    assert "plugin" in image.versions()
    assert "nvidia-cublas 13.8.2.12 is kept" in result.stderr
    assert "ERROR" not in result.stderr


@each_installer
@pytest.mark.parametrize(
    ("wanted", "named"), [("nvidia-cublas==13.1.1.3", "nvidia-cublas"), ("experts", "nvidia-nccl-cu13")]
)
def test_another_version_is_an_error(image, installer, wanted, named):
    result = image.run(*installer.split(), wanted)
    assert result.returncode == 1
    assert named in result.stderr
    assert "protected" in result.stderr


@pytest.mark.parametrize("upgrade", [False, True])
def test_vllm_add_takes_a_package_that_needs_torch_and_none_that_needs_a_newer_nccl(
    image, upgrade, monkeypatch
):
    monkeypatch.setenv("UV_DEFAULT_INDEX", image.environment["UV_DEFAULT_INDEX"])
    for name in ("UV_NO_CACHE", "UV_CACHE_DIR"):  # The guard sets these, and the test's end restores them.
        monkeypatch.setenv(name, "1")
    assert [pin.name for pin in add(Request(["plugin"], upgrade=upgrade), Target(image.root))] == ["plugin"]
    with pytest.raises(ToolError, match="nvidia-nccl-cu13"):
        add(Request(["experts"], upgrade=upgrade), Target(image.root))
    assert upgrade or "experts" not in image.versions()
