"""`--gpu` compiles FlashInfer's modules, and FlashInfer finds them as any user, on a read-only root with no network."""

import json
import shutil

import pytest

import docker
from support import builds
from support.command import succeeds, vllm_images
from support.containers import RESTRICTED
from support.stand_in_driver import with_stand_in_driver
from vllm_images.paths import CONTEXT
from vllm_tools.spec.gpus import GPUS, dotted

pytestmark = pytest.mark.cuda

PATCH = "--- /dev/null\n+++ b/vllm/added.py\n@@ -0,0 +1 @@\n+pass\n"

# The step's own functions, with an empty file for a module. The slow tests compile real ones.
FIND_A_MODULE = """
import importlib.metadata, pathlib, sys
sys.path.insert(0, "/tools")
from vllm_tools.spec.gpus import gpu_named
from vllm_tools.steps import compile_flashinfer as step

provider = pathlib.Path("/tools/vllm_tools/common/gpu/flashinfer/provider.py")
home = step.write_provider(provider, pathlib.Path("/out"), importlib.metadata.version("flashinfer-python"))
(home / "sm90a/sampling").mkdir(parents=True)
(home / "sm90a/sampling/sampling.so").touch()
step.check_found(gpu_named("h100"), home)
print("found", flush=True)
(home / "VERSION").write_text("0.0.1")
step.check_found(gpu_named("h100"), home)
"""
# Where each module would be loaded from, for each compute capability. Compiling is switched off.
LOAD = """
import json, os
os.environ["FLASHINFER_DISABLE_JIT"] = "1"
os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0"
from flashinfer.jit.comm import gen_trtllm_mnnvl_comm_module
from flashinfer.jit.sampling import gen_sampling_module

sampler, all_reduce = gen_sampling_module(), gen_trtllm_mnnvl_comm_module()
found = {
    "path": str(sampler.aot_path),
    "sampler": sampler.build_and_load().implements_function("top_p_sampling_from_probs"),
    "all-reduce": all_reduce.build_and_load().implements_function("trtllm_mnnvl_allreduce_fusion"),
}
os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "8.0"
print(json.dumps(found | {"on another GPU": sampler.is_aot}))
"""
SAMPLERS = """
import json, os, sys
os.environ["FLASHINFER_DISABLE_JIT"] = "1"
os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0"
from flashinfer.jit.sampling import gen_sampling_module

loads = {}
for capability in os.environ["CAPABILITIES"].split():
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = capability
    sampler = gen_sampling_module()
    loads[capability] = sampler.is_aot and sampler.build_and_load().implements_function("top_p_sampling_from_probs")
print(json.dumps(loads))
"""
NAMES = """
import json, sys
sys.path.insert(0, "/opt/vllm-images")
from vllm_tools.common.gpu.flashinfer import modules
from vllm_tools.spec.gpus import gpu_named
print(json.dumps([spec.name for spec in modules.specs_for(gpu_named({gpu!r}))]))
"""


def test_flashinfer_finds_a_module_unless_it_is_for_another_version(containers, image, tmp_path):
    # No image holds the steps.
    volumes = {str(shutil.copytree(CONTEXT / "tools", tmp_path / "tools")): {"bind": "/tools", "mode": "ro"}}
    result = containers.python(image, FIND_A_MODULE, 300, tmpfs={"/out": "exec,mode=1777"}, volumes=volumes)
    assert "found" in result.stdout.split(), result.output
    assert "does not find the modules that were compiled for 9.0a" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "count"), [("8.0", 1), ("10.0a", 4), ("12.0f", 5)])
def test_flashinfer_has_a_recipe_for_each_module(containers, image, gpu, count):
    result = containers.python(image, NAMES.format(gpu=gpu), environment={"FLASHINFER_CUDA_ARCH_LIST": gpu})
    assert len(set(json.loads(result.stdout.splitlines()[-1]))) == count, result.output


@pytest.fixture(scope="module")
def for_h100(module_containers, same_choices):
    return builds.build(module_containers, *same_choices[:4], "--gpu", "h100")


@pytest.mark.slow
def test_the_modules_load_with_nothing_compiled_and_only_on_their_gpu(containers, client, for_h100):
    assert client.images.get(for_h100).labels["vllm-images.gpu"] == "9.0a"
    result = containers.python(with_stand_in_driver(containers, for_h100), LOAD, **RESTRICTED)
    assert result.code == 0, result.output
    assert json.loads(result.stdout.splitlines()[-1]) == {
        "path": "/opt/vllm-images/flashinfer/sm90a/sampling/sampling.so",
        "sampler": True,
        "all-reduce": True,
        "on another GPU": False,
    }


@pytest.mark.slow
def test_a_builds_gate_fails_without_the_module(containers, for_h100, same_choices):
    hidden = [docker.types.Mount("/opt/vllm-images/flashinfer/sm90a", None, "tmpfs")]
    labels = ["--device", "cuda", "--target", "vllm-openai", "--vllm", same_choices[3]]
    result = containers.run(for_h100, labels, entrypoint=["vllm-gate"], mounts=hidden, timeout=300)
    assert (result.code, "sm90a/sampling/sampling.so" in result.stdout) == (1, True), result.output


@pytest.mark.slow
def test_the_layer_is_small_and_a_python_patch_keeps_it(
    containers, client, image, same_choices, for_h100, tmp_path
):
    assert client.images.get(for_h100).attrs["Size"] - client.images.get(image).attrs["Size"] < 100e6
    (tmp_path / "fix.patch").write_text(PATCH)
    options = [*same_choices[:4], "--gpu", "h100", "--patch", tmp_path / "fix.patch", "--verbose"]
    succeeds(done := vllm_images("build", *options, "--tag", builds.new_tag(containers)))
    log = done.stdout + done.stderr
    assert "/step/compile_flashinfer" in log
    assert "compiling for" not in log


@pytest.fixture(scope="module")
def for_all(module_containers, same_choices):
    return builds.build(module_containers, *same_choices[:4], "--gpu", "all")


@pytest.mark.slow
def test_every_common_gpu_finds_a_sampler_that_loads(containers, for_all):
    capabilities = {"CAPABILITIES": " ".join(dotted(target.capability) for target in GPUS)}
    image = with_stand_in_driver(containers, for_all)
    result = containers.python(image, SAMPLERS, environment=capabilities, **RESTRICTED)
    assert result.code == 0, result.output
    loads = json.loads(result.stdout.splitlines()[-1])
    assert [capability for capability in loads if not loads[capability]] == ["7.5", "11.0"]


@pytest.mark.slow
def test_a_module_is_compiled_once_when_the_step_runs_again(containers, same_choices, for_all, for_h100):
    options = [*same_choices[:4], "--gpu", "all", "--gpu", "h100", "--verbose"]
    log = succeeds(vllm_images("build", *options, "--tag", (both := builds.new_tag(containers))))
    assert "compiling for" not in log
    listed = containers.run(both, ["sh", "-c", "cd /opt/vllm-images/flashinfer; ls -d sm80/* sm90a/*"]).stdout
    assert listed.split() == ["sm80/sampling", "sm90a/sampling", "sm90a/trtllm_mnnvl_comm"]
