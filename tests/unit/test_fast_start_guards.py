"""When FAST_START forks, and when it must not, on a miniature vLLM that spawns as the real one does."""

import json
import os
import subprocess
import sys

import pytest

from vllm_tools.image.start import arguments, fast_start
from vllm_tools.image.start.fast import PROGRAM

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the images' code needs Linux")

SERVER = """
import json, multiprocessing, os, resource, time, vllm

def engine(pipe):
    exec(os.environ.get("IN_ENGINE", ""))
    pipe.send([vllm.IMPORTED_BY, vllm.SETTING, os.getppid(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]])
    raise SystemExit(3)

if __name__ == "__main__":
    exec(os.environ.get("LATER", ""))
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, 777))
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=engine, args=[theirs], name="EngineCore")
    child.start()
    theirs.close()
    importer, setting, parent, limit = ours.recv()
    child.join()
    assert (parent, limit, child.exitcode) == (os.getpid(), 777, 3)
    print(json.dumps({"forked": importer == parent, "setting": setting}))
"""
MODULES = {
    "vllm/__init__.py": """
import os, numpy, torch
IMPORTED_BY, SETTING = os.getpid(), os.environ.get("SETTING")
exec(os.environ.get("AT_IMPORT", ""))
""",
    "torch.py": """
import random as default_generator, os, types
cuda = types.SimpleNamespace(is_initialized=lambda: False, synchronize=lambda gpu: STARTED.append((gpu, os.getpid())))
STARTED, THREADS = [], []
set_num_threads = THREADS.append
""",
    "triton/runtime/cache.py": "triton_key = str",
    "triton/runtime/jit.py": """
class JITFunction:
    def __init__(self, function, repr=None):
        self.constants = list(function.__annotations__)
""",
    "triton_kernels/tensor.py": """
import os
from triton.runtime.jit import JITFunction
exec(f"def _topk_forward(x, {os.environ.get('STRIDE', 'stride_rn')}: int, BLOCK: int): pass")
assert "repr" in __import__("inspect").signature(JITFunction.__init__).parameters
def other(stride_rn: int): pass
KERNELS = [JITFunction(_topk_forward), JITFunction(other)]
""",
    "vllm/compilation/wrapper.py": "class TorchCompileWithNoGuardsWrapper: pass",
    # Like the driver, it opens files. Like FlashInfer, it reads a variable and sets it.
    "flashinfer.py": """
import os
FILES = [os.open(__file__, os.O_RDONLY) for _ in range(30)]
os.environ.setdefault("SET_BY_AN_IMPORT", "1")
""",
    **dict.fromkeys(["vllm/v1/worker/gpu_worker.py", "vllm/v1/worker/gpu/model_runner.py"], ""),
    **dict.fromkeys(["vllm/v1/attention/backends/flash_attn.py", "vllm/compilation/backends.py"], ""),
    "transformers/__init__.py": """
from .utils import import_utils
import transformers.models as models
""",
    "transformers/utils/import_utils.py": """
import importlib.metadata, os
exec(os.environ.get("IN_TRANSFORMERS", "importlib.metadata.packages_distributions()"))
globals()[os.environ.get("SCAN", "create_import_structure_from_path")] = lambda path: os.getpid()
""",
    "transformers/models/__init__.py": """
import os
from transformers.utils import import_utils
SCANNED_BY = getattr(import_utils, os.environ.get("SCAN", "create_import_structure_from_path"))(__file__)
""",
    "numpy.py": "import random",
    "setproctitle.py": "getproctitle = str",
    "server.py": SERVER,
    **dict.fromkeys(["vllm/entrypoints/cli/main.py", "vllm/entrypoints/cli/serve.py"], ""),
    "vllm/v1/executor/multiproc_executor.py": "",
    "vllm/v1/engine/core.py": """
import gc
def freeze_gc_heap(): gc.freeze()
class EngineCore:
    def __init__(self): freeze_gc_heap()
""",
}
PYTHON_THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[9], daemon=True).start()"
NATIVE_THREAD = (
    "from ctypes import *; c = CDLL(None); c.pthread_create(byref(c_ulong()), None, c.pause, None)"
)
DRIVERS_THREAD = """
from ctypes import *
c, thread = CDLL(None), c_ulong()
c.pthread_create(byref(thread), None, c.pause, None)
c.pthread_setname_np(thread, b"cuda00001400006")
"""
THREADS_BY_VLLM = "os.environ.update(OMP_NUM_THREADS='3', VLLM_OMP_NUM_THREADS_SET_BY_VLLM='1')"
WRAPPED = """
import sys
os.symlink(os.path.realpath(sys.executable), wrapper := os.environ["PYTHONPATH"] + "/wrapper")
multiprocessing.set_executable(wrapper)
"""
SPARE_DIES = (
    "os.kill(int(open(f'/proc/self/task/{os.getpid()}/children').read()), 9); __import__('time').sleep(.3)"
)
IMPATIENT = "import sys; sys.modules['vllm_tools.image.start.fast.spares']._PATIENCE_SECONDS = 0"
NEVER_FREEZES = "import vllm.v1.engine.core as core; core.EngineCore.__init__ = lambda _: None"
two_cores = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="it needs a second core")


def serve(folder, variables, device="cuda"):
    """What the server printed, and its log."""
    for name, text in MODULES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": str(folder)} | variables
    command = [sys.executable, "-S", PROGRAM, device, "1", "0", folder / "server.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize(
    ("variables", "forked", "said"),
    [
        ({}, True, ""),
        ({"LATER": "os.environ['UNREAD'] = '1'"}, True, ""),
        ({"LATER": "os.environ['SETTING'] = 'new'"}, False, "must start with its own SETTING"),
        ({"LATER": "os.environ['LD_LIBRARY_PATH'] = '/a'"}, False, "must start with its own LD_LIBRARY_PATH"),
        ({"LATER": "os.environ['OMP_NUM_THREADS'] = '3'"}, False, "must start with its own OMP_NUM_THREADS"),
        ({"LATER": THREADS_BY_VLLM, "IN_ENGINE": "assert vllm.torch.THREADS == [3]"}, True, ""),
        ({"AT_IMPORT": DRIVERS_THREAD}, True, ""),
        ({"LATER": WRAPPED}, False, "starts EngineCore through wrapper"),
        ({"LATER": SPARE_DIES}, False, ""),
        ({"AT_IMPORT": "__version__ = '99.0.0'"}, True, ""),
        (
            {"AT_IMPORT": IMPATIENT, "LATER": "time.sleep(1)"},
            False,
            "has spawned no process named EngineCore",
        ),
        ({"AT_IMPORT": "__path__ = []"}, False, "this vLLM is laid out differently"),
        ({"AT_IMPORT": PYTHON_THREAD}, False, "an import has started a thread"),
        ({"AT_IMPORT": NATIVE_THREAD}, False, "an import has started a thread"),
        ({"AT_IMPORT": "torch.cuda.is_initialized = lambda: True"}, False, "CUDA has started"),
    ],
)
def test_the_engine_core_is_forked_only_where_that_changes_nothing(tmp_path, variables, forked, said):
    seen, log = serve(tmp_path, variables)
    assert seen == {"forked": forked, "setting": "new" if "SETTING" in said else None}
    assert log.count(said) == 1 if said else not log


def test_the_engine_core_of_one_gpu_starts_it_early_and_keeps_what_that_opened_and_set(tmp_path):
    check = """
import sys
assert vllm.torch.STARTED == [("cuda:0", os.getpid())]
assert all(os.read(file, 7) == b"\\nimport" for file in sys.modules["flashinfer"].FILES)
assert os.environ["SET_BY_AN_IMPORT"]
"""
    seen, log = serve(tmp_path, {"IN_ENGINE": check, "LATER": "assert not vllm.torch.STARTED"}, "cuda:0")
    assert (seen["forked"], log) == (True, "")


def test_the_imports_stay_frozen_until_the_engine_core_has_started_and_its_own_garbage_is_freed(tmp_path):
    check = """
import gc, weakref, vllm.v1.engine.core as core
def garbage(): pass
garbage.cycle, watched = garbage, weakref.ref(garbage)
gc.freeze(); del garbage; gc.unfreeze(); gc.collect()
assert gc.get_freeze_count() and not watched()
core.EngineCore()
assert len(gc.get_objects()) < 100
gc.unfreeze()
assert not gc.get_freeze_count()
"""
    assert serve(tmp_path, {"IN_ENGINE": check}, "cuda:0")[1] == ""


def test_only_the_routing_kernels_stride_stops_being_a_constant(tmp_path):
    check = "from triton_kernels.tensor import *; assert [k.constants for k in KERNELS] == [['BLOCK'], ['stride_rn']]"
    assert serve(tmp_path, {"IN_ENGINE": check})[1] == ""


@two_cores
@pytest.mark.parametrize(
    "variables", [{}, {"IN_TRANSFORMERS": ""}], ids=["it lists the packages", "it does not"]
)
def test_another_process_scans_the_models_of_transformers(tmp_path, variables):
    check = "import transformers; assert transformers.models.SCANNED_BY != os.getpid()"
    assert serve(tmp_path, {"LATER": check} | variables)[1] == ""


@pytest.mark.parametrize(
    ("variables", "device", "said"),
    [
        pytest.param({"SCAN": "renamed"}, "cuda", "without the help of a second core", marks=two_cores),
        pytest.param({"AT_IMPORT": "import transformers"}, "cuda", "did not take the list", marks=two_cores),
        ({"AT_IMPORT": "del torch.cuda.synchronize"}, "cuda:0", "could not start early"),
        ({"AT_IMPORT": "import triton_kernels.tensor"}, "cuda", "triton_kernels was imported too early"),
        ({"IN_ENGINE": "import triton_kernels.tensor", "STRIDE": "a"}, "cuda", "has no constant stride_rn"),
        ({"AT_IMPORT": "import vllm.compilation as c; c.__path__ = []"}, "cuda", "is traced at each start"),
        ({"AT_IMPORT": NEVER_FREEZES}, "cuda:0", "garbage collections take longer"),
        ({}, "cpu", "a saved model may be compiled again"),
        ({}, "cpu", "Inductor's headers may be compiled again"),
    ],
)
def test_a_hook_that_cannot_work_says_so_and_the_others_go_on(tmp_path, variables, device, said):
    seen, log = serve(tmp_path, variables, device)
    assert seen["forked"]
    assert said in log


@pytest.mark.parametrize(
    ("words", "device", "expected"),
    [
        ("", "cpu", (1, 1)),
        ("", "cuda", (1, 0)),
        ("-tp 2 -pp 2 -dp 3", "cuda", (3, 4)),
        ("-tp 2 --distributed-executor-backend ray", "cpu", (1, 0)),
        ("-dp 4 -dpl 2", "cuda", (0, 0)),
        ("--numa-bind", "cuda", (0, 0)),
        ("-tp 2 --nnodes 2", "cuda", (0, 0)),
    ],
)
def test_no_more_processes_are_forked_than_vllm_will_spawn(words, device, expected):
    assert fast_start.processes(arguments.parse(words.split()), device, {}) == expected


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        ("", {}, "cuda:0"),
        ("-tp 2", {}, "cuda"),
        ("-dp 2", {}, "cuda"),
        ("--device-ids 1", {}, "cuda"),
        ("--distributed-executor-backend ray", {}, "cuda"),
        ("", {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}, "cuda"),
    ],
)
def test_no_gpu_is_started_early_that_the_engine_core_may_not_use(words, variables, expected):
    assert fast_start.device_name(arguments.parse(words.split()), "cuda", variables) == expected


@pytest.mark.parametrize("value", ["", "0", "off"])
def test_it_is_off_unless_asked_for(value):
    assert fast_start.command(["vllm", "serve"], arguments.Options(), {"FAST_START": value}) == [
        "vllm",
        "serve",
    ]
