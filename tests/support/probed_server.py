"""A server with no network, asked from inside its container, and an extension that reports a worker's state."""

import json
import time
from dataclasses import dataclass

from docker.models.containers import Container

from support import serving
from support.containers import wait_for

EXTENSION = """
import ctypes, os, resource, signal, sys

def plugin():
    os.environ["PLUGIN_RAN_BEFORE_THE_WORKER"] = str("vllm.v1.worker.cpu_worker" not in sys.modules)

class Probe:
    def state(self):
        import psutil, torch
        torch.ones(512, 512).softmax(0) @ torch.ones(512, 512)
        openmp, ours = ctypes.CDLL(None), psutil.Process()
        cores = [sorted(os.sched_getaffinity(thread.id)) for thread in ours.threads()]
        return {
            "threads": [torch.get_num_threads(), openmp.omp_get_max_threads()],
            "libraries": torch.__config__.parallel_info(),
            "block time": openmp.kmp_get_blocktime(),
            "main thread's cores": sorted(os.sched_getaffinity(0)),
            "cores of their own": sorted({each[0] for each in cores if len(each) == 1}),
            "parents": [parent.name() for parent in ours.parents()],
            "limit": resource.getrlimit(resource.RLIMIT_NOFILE),
            "blocked": sorted(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))),
            "variables": dict(os.environ),
        }
"""
PROBED = ["--worker-extension-cls=probe.Probe"]
# These differ between any two starts, or say which start it is.
_OWN_VARIABLES = (
    "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR",
    "TORCHINDUCTOR_CACHE_DIR",  # vLLM moves these two into the folder of a model that it saves.
    "TRITON_CACHE_DIR",
    "HOSTNAME",
    "FAST_START",
    "VLLM_DIST_IDENT",
    "VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME",
)
_REQUESTS = [
    {"temperature": 0, "logprobs": 3},
    {"temperature": 0.9, "top_p": 0.9, "seed": 7, "logprobs": 3},
    {"temperature": 1.0, "logprobs": 1},  # The server's own seed decides this one.
]


def write_probe(folder, as_plugin):
    folder.mkdir(parents=True)
    (folder / "probe.py").write_text(EXTENSION)
    if as_plugin:
        (info := folder / "probe-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: probe\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[vllm.general_plugins]\nprobe = probe:plugin\n")
    return folder


@dataclass
class Server:
    container: Container

    @property
    def log(self):
        return serving.log(self.container)

    def ask(self, route, body=None):
        data = ["--json", json.dumps(body)] if body else []
        done = self.container.exec_run(["curl", "-sS", "--fail-with-body", f"127.0.0.1:8000{route}", *data])
        assert done.exit_code == 0, done.output.decode() + self.log
        return json.loads(done.output)

    def wait_until_ready(self):
        def ready():
            serving.assert_running(self.container)
            time.sleep(0.5)
            return b"Application startup complete" in self.container.logs(tail=10)

        wait_for(ready, serving.START_SECONDS, "the server to be ready")
        return self

    def answers(self, **more):
        """Tokens and log-probabilities."""
        common = {"prompt": "Once upon a time", "max_tokens": 12, "ignore_eos": True} | more
        return [self.ask("/v1/completions", common | request)["choices"][0] for request in _REQUESTS]

    def workers(self):
        states = self.ask("/collective_rpc", {"method": "state"})["results"]
        for state in states:
            state["variables"] = {n: v for n, v in state["variables"].items() if n not in _OWN_VARIABLES}
            # Each import of OpenCV adds its folder once more.
            state["variables"]["LD_LIBRARY_PATH"] = set(
                state["variables"].get("LD_LIBRARY_PATH", "").split(":")
            )
        return states

    @property
    def imports(self):
        """How many processes have imported torch, by the line that -X importtime writes for it."""
        return sum(line.endswith(" torch._C") for line in self.log.splitlines())
