"""What the images hold, and what they must not."""

from itertools import takewhile

import pytest
from packaging.version import Version

from support import builds
from support.layers import digests_through
from vllm_tools.spec.platform import image_environment

GB = 10**9
SIZE_BUDGETS = {"cpu": 5.5 * GB, "cuda": 9.6 * GB}
LAYER_BUDGET = 2.5 * GB

LEFTOVERS = r"""
for program in cmake ccache; do command -v "$program"; done
find /cache /home/vllm /root /tmp /workspace /var/lib/apt/lists /var/cache/apt -type f -size +0 ! -name '.*'
find /opt -name '*.whl' -o -name CMakeCache.txt -o -name '*.tar.gz' -size +1M
ls -d /step /tools /offline /source /opt/onednn 2>/dev/null
"""
STALE_BYTECODE = """
import importlib.util, json, pathlib, sysconfig
site = pathlib.Path(sysconfig.get_path("purelib"))
sources = [*site.glob("vllm/**/*.py"), *site.glob("torch/nn/**/*.py"), *pathlib.Path("/opt/vllm-images").rglob("*.py")]
def is_fresh(source):
    cached = pathlib.Path(importlib.util.cache_from_source(source))
    return cached.exists() and cached.read_bytes()[8:16] == importlib.util.source_hash(source.read_bytes())
print(json.dumps([len(sources), [str(source) for source in sources if not is_fresh(source)]]))
"""
OP_AGAINST_TORCH = """
import json, torch
from vllm import _custom_ops as ops
torch.manual_seed(0)
x, weight = torch.randn(7, 256), torch.randn(256)
out = torch.empty_like(x)
ops.rms_norm(out, x, weight, 1e-6)
torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [256], weight, 1e-6))
out = torch.empty(7, 128)
torch.ops._C.silu_and_mul(out, x)
torch.testing.assert_close(out, torch.nn.functional.silu(x[:, :128]) * x[:, 128:])
print(json.dumps(sorted({line.split("/")[-1].strip() for line in open("/proc/self/maps") if "/vllm/_C" in line})))
"""
VLLM_METADATA = """
import importlib.metadata, json
dist = importlib.metadata.distribution("vllm")
print(json.dumps([dist.requires, sorted(file.name for file in dist.files if file.name.startswith("_C"))]))
"""
INSPECT_AFRESH = """
import json, os, pathlib
from vllm.model_executor.models.registry import ModelRegistry
for name in ("Qwen2VLForConditionalGeneration", "WhisperForConditionalGeneration"):
    ModelRegistry.models[name].inspect_model_cls()
shipped = pathlib.Path("/opt/vllm-images/modelinfos")
fresh = pathlib.Path(os.environ["VLLM_CACHE_ROOT"], "modelinfos").glob("*.json")
print(json.dumps([len(os.listdir(shipped)), [file.read_text() == (shipped / file.name).read_text() for file in fresh]]))
"""
LINEAR_LAYER = """
import os, torch
from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
torch.set_default_dtype(getattr(torch, os.environ["DTYPE"]))
layer, x = torch.nn.Linear(576, 3072).requires_grad_(False), torch.randn(8, 576)
expected = layer(x)
dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
torch.testing.assert_close(layer.cpu_linear(x, layer.weight, layer.bias), expected, atol=1e-4, rtol=1e-4)
"""
EXTENSION_FILES = {"avx2": "_C_AVX2.abi3.so", "avx512": "_C_AVX512.abi3.so", "avx512bf16": "_C.abi3.so"}


@pytest.fixture(scope="module")
def facts(image, module_containers):
    return builds.facts(module_containers, image)


def test_labels_facts_and_versions_agree(any_image, device, client, containers):
    labels = client.images.get(any_image).labels
    facts, versions = builds.facts(containers, any_image), builds.installed(containers, any_image)
    assert labels["org.opencontainers.image.version"] == facts["release"] == Version(versions["vllm"]).public
    assert labels["vllm-images.device"] == facts["device"] == device
    assert labels["vllm-images.sources"] == facts["sources"]
    if device == "cpu":
        assert (labels["vllm-images.triton-cpu"] == "yes") == facts["triton_cpu"] == ("triton" in versions)
        assert labels["vllm-images.cpu-isa"] == (facts["cpu_isa"][0] if len(facts["cpu_isa"]) == 1 else "all")
    else:
        assert labels["vllm-images.triton-kernels"] == facts["triton_kernels"]


def test_the_locks_assume_the_python_that_the_image_has(image, containers):
    source = "import json, packaging.markers as markers; print(json.dumps(markers.default_environment()))"
    real = builds.run_json(containers, image, source)
    assumed = {name: value for name, value in image_environment(real["platform_machine"]).items() if value}
    assert assumed.items() <= real.items()


def test_every_target_has_the_versions_that_ship(any_image, image, containers):
    assert builds.installed(containers, image).items() <= builds.installed(containers, any_image).items()


def test_every_target_shares_the_runtime_layers(any_image, image, engine, client):
    shared = digests_through(engine, image, "wheelhouse")
    assert len(shared) > 6
    assert builds.layers(client, any_image)[: len(shared)] == shared


def test_nothing_of_the_build_is_left(image, containers):
    assert containers.run(image, ["-c", LEFTOVERS], entrypoint=["sh"], user="0").output == ""


def test_bytecode_is_precompiled(image, containers):
    count, stale = builds.run_json(containers, image, STALE_BYTECODE)
    assert count > 2000
    assert stale == []


def test_size_budgets(image, device, facts, client):
    if facts["extras"] or facts["wheelhouse"]:
        pytest.skip("the budgets are for the image with nothing added")
    sizes = [layer["Size"] for layer in client.api.history(image)]
    assert sum(sizes) <= SIZE_BUDGETS[device]
    assert max(sizes) <= LAYER_BUDGET


def bytes_stored_twice(image, client, containers):
    """What the layers above Debian's hold and a container does not see, since a later layer replaced or removed it."""
    newest_first = client.api.history(image)
    ours = takewhile(lambda layer: "apt.sh install" not in layer["CreatedBy"], newest_first)
    seen = containers.run(
        image,
        ["/opt", "/usr/local", "/vllm-workspace", "!", "-type", "d", "-printf", "%s\n"],
        entrypoint=["find"],
    )
    return sum(layer["Size"] for layer in ours) - sum(map(int, seen.stdout.split()))


def test_no_file_is_stored_in_two_layers(image, engine, client, containers):
    if engine.info["Driver"] != "overlay2":
        pytest.skip("only the classic image store gives a layer's size in exact bytes")
    # The allowance is for /etc/passwd, and for links, which the engine and find count differently.
    assert abs(bytes_stored_twice(image, client, containers)) < 10_000
    copied_up = containers.derive(image, "USER 0\nRUN chmod 700 /opt/vllm-images/strip_pins.py")
    assert bytes_stored_twice(copied_up, client, containers) > 10_000


@pytest.mark.cuda
@pytest.mark.slow
def test_the_release_before_has_the_same_torch_and_nvidia_layers(image, facts, engine, client, containers):
    if (facts["release"], facts["wheelhouse"]) != ("0.36.0", []):
        pytest.skip("this compares two locks that ship")
    older = builds.build(containers, "--device", "cuda", "--gpu", "none", "--release", "0.35.0")
    shared = digests_through(engine, image, "gpu-kernels")
    assert builds.layers(client, older)[: len(shared)] == shared
    assert builds.installed(containers, older)["vllm"] == "0.35.0"


@pytest.mark.cpu
def test_compiled_ops_agree_with_torch(image, facts, containers):
    loaded = builds.run_json(containers, image, OP_AGAINST_TORCH)
    assert len(loaded) == 1
    assert loaded[0] in ([EXTENSION_FILES[isa] for isa in facts["cpu_isa"]] or ["_C.abi3.so"])


@pytest.mark.cpu
@pytest.mark.parametrize(("dtype", "newest_isa"), [("float32", "AVX2"), ("bfloat16", "AVX512_CORE")])
def test_matmuls_avoid_the_scalar_loops_of_debians_onednn(dtype, newest_isa, image, facts, containers):
    if facts["sources"] != "pypi":
        pytest.skip("this image has the official wheel's oneDNN")
    environment = {"DTYPE": dtype, "ONEDNN_MAX_CPU_ISA": newest_isa}
    result = containers.python(image, LINEAR_LAYER, environment=environment)
    assert result.code == 0, result.output
    assert "fallback to torch linear" in result.output


@pytest.mark.slow
def test_the_shipped_answers_about_models_are_vllms_own(image, containers):
    count, same = builds.run_json(containers, image, INSPECT_AFRESH)
    assert count > 200
    assert same == [True, True]


@pytest.mark.cpu
def test_the_compiled_wheel_names_its_torch_and_holds_the_extensions_asked_for(image, facts, containers):
    if facts["sources"] != "pypi":
        pytest.skip("this image holds the official wheel")
    requires, extensions = builds.run_json(containers, image, VLLM_METADATA)
    assert f"torch=={builds.installed(containers, image)['torch']}" in requires
    assert [line for line in requires if "://" in line] == []
    assert extensions == sorted(EXTENSION_FILES[isa] for isa in facts["cpu_isa"])
