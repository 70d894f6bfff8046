"""One CUDA image with every recipe of docs/guides/official-image.md, and vLLM's code for each, with no GPU."""

import json
import re
import shlex

import pytest

from support import builds, manual
from support.layers import digests_through
from support.stand_in_driver import with_stand_in_driver
from vllm_images.network import host_network
from vllm_tools.image.start.check_connectors import LOGGER_VARIABLE, SDK_LOGGER

pytestmark = [pytest.mark.slow, pytest.mark.cuda]

# As on OpenShift, and with no network. LMCache would otherwise try to report its use.
RESTRICTED = {
    "user": "4321:0",
    "read_only": True,
    "tmpfs": dict.fromkeys(("/tmp", "/cache"), "exec,mode=1777"),
    "shm_size": "1g",
    "environment": {"HOME": "/tmp", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"},
}

NIXL = """
import time, torch
from vllm.distributed.nixl_utils import NixlWrapper, nixl_agent_config

there, here = torch.arange(1 << 18, dtype=torch.float32), torch.zeros(1 << 18)
prefill, decode = (NixlWrapper(name, nixl_agent_config(backends=["UCX"])) for name in ("prefill", "decode"))
remote, local = prefill.register_memory(there).trim(), decode.register_memory(here).trim()
read = decode.initialize_xfer("READ", local, remote, decode.add_remote_agent(prefill.get_agent_metadata()))
state = decode.transfer(read)
while state == "PROC":
    time.sleep(0.01)
    state = decode.check_xfer_state(read)
result = [state, torch.equal(here, there)]
"""

MOONCAKE = """
import os, torch
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton, without which 0.33.0 cannot import the connector.
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import TransferEngine

here, there = torch.arange(1 << 18, dtype=torch.float32), torch.zeros(1 << 18)
prefill, decode = TransferEngine(), TransferEngine()
for engine, cache in ((prefill, here), (decode, there)):
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.batch_register_memory([cache.data_ptr()], [cache.nbytes]) == 0
peer = f"127.0.0.1:{decode.get_rpc_port()}"
status = prefill.batch_transfer_sync_write(peer, [here.data_ptr()], [there.data_ptr()], [here.nbytes])
result = [status, torch.equal(here, there)]
"""

# A connector's scheduler half needs no GPU. The one that has a server also looks a prompt up there.
LMCACHE = """
import subprocess, time, urllib.request
server = "lmcache server --host 127.0.0.1 --http-host 127.0.0.1 --l1-size-gb 0.2 --eviction-policy LRU"
subprocess.Popen(server.split())

from transformers import LlamaConfig
from vllm import SamplingParams
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=2).save_pretrained("/tmp/model")
model = ModelConfig("/tmp/model", skip_tokenizer_init=True, dtype="float16")
subprocess.run("curl -s --retry 60 --retry-delay 1 --retry-connrefused 127.0.0.1:8080".split(), check=True)
result = {"metrics": urllib.request.urlopen("http://127.0.0.1:8080/metrics").read().decode()}
for settings in SETTINGS:
    transfer = KVTransferConfig(**settings)
    try:
        config = VllmConfig(
            model_config=model,
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=16),
            kv_transfer_config=transfer,
        )
        connector = KVConnectorFactory.create_connector(config, KVConnectorRole.SCHEDULER, KVCacheConfig(0, [], []))
    except (ImportError, TypeError) as error:
        result[transfer.kv_connector] = repr(error)
        continue
    if transfer.kv_connector == "LMCacheMPConnector":
        request = Request("1", list(range(600)), SamplingParams(), None)
        while (found := connector.get_num_new_matched_tokens(request, 0)[0]) is None:
            time.sleep(0.05)
        assert found == 0
    else:
        assert connector._lmcache_engine.lookup_client
    result[transfer.kv_connector] = "yes"
"""

VIDEO = """
import cv2, numpy
from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

film = cv2.VideoWriter("/tmp/film.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 4, (64, 48))
for brightness in (0, 80, 160, 240):
    film.write(numpy.full((48, 64, 3), brightness, numpy.uint8))
film.release()
reader = VideoMediaIO(ImageMediaIO(), num_frames=4, backend="torchcodec")
try:
    loaded = reader.load_bytes(open("/tmp/film.mp4", "rb").read())
    result = [round(int(frame[24, 32, 0]) / 80) for frame in getattr(loaded, "media", loaded)[0]]
except (ImportError, OSError, RuntimeError) as error:
    result = str(error)
"""

# vLLM has no code of its own for this: NCCL and the connectors open the library, which opens a provider for each card.
RDMA = """
import ctypes, glob, pathlib
ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)
ctypes.CDLL("librdmacm.so.1")
result = [path.read_text().split()[1] for path in pathlib.Path("/etc/libibverbs.d").iterdir()]
for name in result:
    (provider,) = glob.glob(f"/usr/lib/*/libibverbs/lib{name}-rdmav*.so")
    ctypes.CDLL(provider)
"""

MODEL_LIBRARIES = """
import functools, os
os.environ["VLLM_USE_MODELSCOPE"] = "true"
import gguf, numpy, torch, transformers
from vllm.model_executor.models import openvla
from vllm.models.flint.gguf_nvfp4 import gguf_nvfp4_weights_iterator
from vllm.transformers_utils.config import get_config

result = {}
writer = gguf.GGUFWriter("/tmp/model.gguf", "flint")
writer.add_tensor("output_norm.weight", numpy.arange(4, dtype=numpy.float32))
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
result["gguf"] = {name: each.tolist() for name, each in gguf_nvfp4_weights_iterator("/tmp/model.gguf", "cpu")}

# With no memory for the weights. An older timm reads the values of this one tensor.
torch.linspace = functools.partial(torch.linspace, device="cpu")
with torch.device("meta"):
    backbone = openvla.PrismaticVisionBackbone(
        image_sizes=openvla._OPENVLA_IMAGE_SIZES,
        timm_model_ids=openvla._OPENVLA_TIMM_MODEL_IDS,
        timm_override_act_layers=(None, None),
        use_fused_vision_backbone=True,
    )
    result["timm"] = list(backbone(torch.zeros(1, 6, 224, 224)).shape)

small = transformers.LlamaConfig(num_hidden_layers=1, hidden_size=64, intermediate_size=64, vocab_size=8)
transformers.LlamaForCausalLM(small).save_pretrained("/tmp/model")
result["modelscope"] = get_config("/tmp/model", trust_remote_code=False).hidden_size

# vLLM does not import accelerate. Transformers does, for the models whose code passes a device map.
offloaded = transformers.AutoModelForCausalLM.from_pretrained(
    "/tmp/model", device_map={"model": "cpu", "lm_head": "disk"}, offload_folder="/tmp/offloaded"
)
result["accelerate"] = list(offloaded(torch.tensor([[1, 2]])).logits.shape)
"""


def table_rows(page, heading):
    """The cells of each row of the page's tables that have this column."""
    tables = re.findall(r"(?:^\|.*\n)+", manual.read(page), re.MULTILINE)
    rows = (row for table in tables if f"| {heading} |" in table for row in table.splitlines()[2:])
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def parity_options():
    recipes = (
        code
        for row in table_rows("guides/official-image.md", "To add it")
        for code in re.findall("`(.*?)`", row[-1])
    )
    return [word for recipe in recipes for word in shlex.split(recipe)]


@pytest.fixture(scope="module")
def full_image(module_containers, same_choices):
    return builds.build(module_containers, *same_choices, *parity_options())


@pytest.fixture
def result_of(containers, full_image):
    """The value of a program's `result`. It ends at once, since the connectors' threads may never stop."""

    def run(source, image=full_image):
        ending = "import json, os\nprint('\\nresult:', json.dumps(result), flush=True)\nos._exit(0)"
        done = containers.python(image, f"{source}\n{ending}", 300, **RESTRICTED)
        assert done.code == 0, done.output
        return json.loads(re.search("^result: (.*)", done.stdout, re.MULTILINE)[1])

    return run


def test_the_recipes_add_to_the_stock_image_and_change_none_of_its_packages(
    full_image, image, engine, containers
):
    assert digests_through(engine, full_image, "dependencies") == digests_through(
        engine, image, "dependencies"
    )
    stock, full = (builds.installed(containers, each) for each in (image, full_image))
    assert stock.items() < full.items()
    assert full.keys() >= {"av", "pandas", "ray", "runai-model-streamer"}
    assert "nixl-cu12" not in full
    tools = containers.run(full_image, ["-c", "id -u && which lsof make jq numactl"], entrypoint=["sh"])
    assert (tools.code, tools.stdout.split()[0]) == (0, "0")


def test_nixl_moves_a_tensor(result_of):
    assert result_of(NIXL) == ["DONE", True]


def test_mooncake_moves_a_tensor_over_tcp(result_of, containers, full_image):
    """Its library links NVIDIA's driver."""
    assert result_of(MOONCAKE, with_stand_in_driver(containers, full_image)) == [0, True]


def test_lmcaches_connectors_start_as_the_manual_says(result_of, same_choices, containers, full_image):
    column = 1 if same_choices[3] == "0.33.0" else 2
    rows = table_rows("adding-packages.md", "With 0.33.0 | With later releases")
    expected = {row[0].strip("`"): row[column] for row in rows}
    (dynamic,) = map(json.loads, manual.blocks(manual.read("adding-packages.md"), "json"))
    settings = [
        dynamic if name == dynamic["kv_connector"] else {"kv_connector": name, "kv_role": "kv_both"}
        for name in expected
    ]
    image, variables = full_image, {}
    if same_choices[3] == "0.33.0":  # Its LMCache imports Mooncake, which links the driver.
        image = with_stand_in_driver(containers, full_image)
        variables = {LOGGER_VARIABLE: SDK_LOGGER, "CUDA_VISIBLE_DEVICES": ""}
    found = result_of(f"import os\nos.environ.update({variables})\nSETTINGS = {settings}\n{LMCACHE}", image)
    assert "lmcache" in found.pop("metrics")  # Through the OpenTelemetry that LMCache's range rules out.
    assert {name: "yes" if said == "yes" else "no" for name, said in found.items()} == expected, found


def test_torchcodec_decodes_a_video_only_with_the_extra(result_of, image):
    assert result_of(VIDEO) == [0, 1, 2, 3]
    assert "torchcodec" in result_of(VIDEO, image).lower()


def test_every_rdma_provider_loads(result_of):
    assert {"mlx5", "efa"} <= set(result_of(RDMA))


def test_vllm_uses_the_model_libraries(result_of):
    assert result_of(MODEL_LIBRARIES) == {
        "gguf": {"model.norm.weight": [0, 1, 2, 3]},
        "timm": [1, 256, 2176],
        "modelscope": 64,
        "accelerate": [1, 2, 8],
    }


def test_without_the_extras_nixl_passes_the_gate_and_lmcache_is_refused(containers, image, hub_options):
    def add(name):
        environment = hub_options["environment"] | {"PYPI_INDEX": host_network().index_url}
        options = hub_options | {"environment": environment, "user": "0"}
        return containers.run(image, [name], 600, entrypoint=["vllm-add"], **options)

    assert "gate passed" in add("nixl").stdout
    refused = add("lmcache")
    assert refused.code == 1
    assert "--extra lmcache" in refused.stderr
