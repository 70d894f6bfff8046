"""When FAST_START forks, and when it must not, on a miniature vLLM that spawns as the real one does."""

import json
import os
import subprocess
import sys

import pytest

from support.launcher import assert_outcome, machine, start
from vllm_tools.image.start import arguments, check_cpu, fast_start
from vllm_tools.image.start.fast import PROGRAM, RELEASES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the images' code needs Linux")

SERVER = """
import json, multiprocessing, os, resource, vllm

def engine(pipe):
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
__version__, IMPORTED_BY, SETTING = os.environ["VERSION"], os.getpid(), os.environ.get("SETTING")
exec(os.environ.get("AT_IMPORT", ""))
""",
    "torch.py": """
import random as default_generator, types
cuda = types.SimpleNamespace(is_initialized=lambda: False)
""",
    "numpy.py": "import random",
    "setproctitle.py": "getproctitle = str",
    "server.py": SERVER,
    **dict.fromkeys(["vllm/entrypoints/cli/main.py", "vllm/entrypoints/cli/serve.py"], ""),
    **dict.fromkeys(["vllm/v1/engine/core.py", "vllm/v1/executor/multiproc_executor.py"], ""),
}
PYTHON_THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[9], daemon=True).start()"
NATIVE_THREAD = (
    "from ctypes import *; c = CDLL(None); c.pthread_create(byref(c_ulong()), None, c.pause, None)"
)
SPARE_DIES = (
    "os.kill(int(open(f'/proc/self/task/{os.getpid()}/children').read()), 9); __import__('time').sleep(.3)"
)


@pytest.mark.parametrize(
    ("variables", "forked", "said"),
    [
        ({}, True, ""),
        ({"LATER": "os.environ['UNREAD'] = '1'"}, True, ""),
        ({"LATER": "os.environ['SETTING'] = 'new'"}, False, "must start with its own SETTING"),
        ({"LATER": "os.environ['LD_LIBRARY_PATH'] = '/a'"}, False, "must start with its own LD_LIBRARY_PATH"),
        ({"LATER": SPARE_DIES}, False, ""),
        ({"VERSION": "0.99.0"}, False, "vLLM 0.99.0 is not among the known releases"),
        ({"AT_IMPORT": "__path__ = []"}, False, "is not laid out like release"),
        ({"AT_IMPORT": PYTHON_THREAD}, False, "an import has started a thread"),
        ({"AT_IMPORT": NATIVE_THREAD}, False, "an import has started a thread"),
        ({"AT_IMPORT": "torch.cuda.is_initialized = lambda: True"}, False, "CUDA has started"),
    ],
)
def test_the_engine_core_is_forked_only_where_that_changes_nothing(tmp_path, variables, forked, said):
    for name, text in MODULES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"VERSION": f"{RELEASES[0]}+cpu", "PYTHONPATH": str(tmp_path)} | variables
    command = [sys.executable, PROGRAM, "cuda", "1", "0", tmp_path / "server.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"forked": forked, "setting": "new" if "SETTING" in said else None}
    assert done.stderr.count(said) == 1 if said else not done.stderr


@pytest.mark.parametrize(
    ("words", "device", "expected"),
    [
        ("", "cpu", (1, 1)),
        ("", "cuda", (1, 0)),
        ("-tp 2 -pp 2 -dp 3", "cuda", (3, 4)),
        ("-tp 2 --distributed-executor-backend ray", "cpu", (1, 0)),
        ("-dp 4 -dpl 2", "cuda", (0, 0)),
        ("-tp 2 --nnodes 2", "cuda", (0, 0)),
    ],
)
def test_no_more_processes_are_forked_than_vllm_will_spawn(words, device, expected):
    assert fast_start.processes(arguments.parse(words.split()), device, {}) == expected


@pytest.mark.parametrize("value", ["", "0", "off"])
def test_it_is_off_unless_asked_for(value):
    assert fast_start.command(["vllm", "serve"], arguments.Options(), {"FAST_START": value}) == [
        "vllm",
        "serve",
    ]


@pytest.mark.parametrize(("value", "expected"), [("0", "warning: set FAST_START=1"), ("1", None)])
def test_it_is_advised_where_a_saved_model_would_be_compiled_again(tmp_path, value, expected):
    (tmp_path / "torch_compile_cache/torch_aot_compile").mkdir(parents=True)
    attempt = start(machine(tmp_path), "", {"VLLM_CACHE_ROOT": str(tmp_path), "FAST_START": value})
    assert_outcome(check_cpu.warm_start(attempt), expected)
