"""FAST_START=1 beside a normal start: only the time may differ."""

import re

import pytest

from support import serving, tiny_model
from support.launcher import API_SERVER
from support.probed_server import PROBED, Server, write_probe

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

EAGER = ["--enforce-eager"]
LORA = [*EAGER, "--enable-lora", "--lora-modules", "adapter=/files/lora"]
TWO_WORKERS = [*EAGER, "--tensor-parallel-size=2"]
# Arguments, the cores of each worker, and whether a plugin is installed.
CASES = {
    "two threads, a plugin and a LoRA": (LORA, [[0, 1]], True),
    "two threads": (EAGER, [[0, 1]], False),
    "two workers": (TWO_WORKERS, [[1], [0]], False),
    "compiled": ([], [[0, 1]], False),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    folder.chmod(0o755)
    tiny_model.write_model(folder / "model")
    tiny_model.write_lora(folder / "lora")
    write_probe(folder / "plugin", as_plugin=True)
    write_probe(folder / "no plugin", as_plugin=False)
    return folder


@pytest.fixture
def start(containers, image, files):
    cache = containers.volume()

    def started(fast, arguments, plugin=False, command=(), **variables):
        environment = {
            "FAST_START": str(int(fast)),
            "PYTHONPATH": "/files/plugin" if plugin else "/files/no plugin",
            "PYTHONPROFILEIMPORTTIME": "1",
            "VLLM_SERVER_DEV_MODE": "1",
            # Even an eager server compiles a function for log-probabilities, which takes half a minute.
            "TORCH_COMPILE_DISABLE": str(int(EAGER[0] in arguments)),
        }
        container = containers.start(
            image,
            [*command, "--model=/files/model", *tiny_model.ARGUMENTS, *PROBED, *arguments],
            environment=environment | variables,
            volumes={str(files): {"bind": "/files", "mode": "ro"}, cache: {"bind": "/cache"}},
            shm_size="2g",
        )
        return Server(container)

    return started


@pytest.mark.parametrize("case", CASES)
def test_only_the_time_differs(start, case):
    arguments, cores, plugin = CASES[case]
    binding = "|".join(",".join(map(str, each)) for each in cores)
    seen = {}
    for fast in (False, True):
        server = start(fast, arguments, plugin, VLLM_CPU_OMP_THREADS_BIND=binding).wait_until_ready()
        answers = [server.answers(), *([server.answers(model="adapter")] if arguments == LORA else [])]
        seen[fast] = {"answers": answers, "workers": server.workers()}
        assert server.imports == (1 if fast else 2 + len(cores))
        assert server.container.exec_run(["vllm-health"]).exit_code == 0
        # No spare is left over.
        seen[fast]["processes"] = sorted(name for _, name in serving.processes(server.container))
        seen[fast]["status"] = serving.stop(server.container)
        # Each hook says when it has had no effect.
        assert "note: FAST_START" not in server.log
        assert "hashes its settings in an unknown way" not in server.log
    for fast, normal in zip(seen[True].pop("workers"), workers := seen[False].pop("workers"), strict=True):
        assert fast == normal
    assert seen[True] == seen[False]
    assert seen[True]["status"] == 0
    for worker, own in zip(workers, cores, strict=True):
        assert (worker["threads"], worker["cores of their own"]) == ([len(own)] * 2, own)
        assert worker["main thread's cores"] == own[:1]
        assert worker["variables"].get("PLUGIN_RAN_BEFORE_THE_WORKER") == ("True" if plugin else None)
    if arguments == LORA:
        plain, adapted = seen[True]["answers"]
        assert plain[0] != adapted[0]


def test_each_worker_loads_its_own_saved_model_of_the_transformers_backend_and_never_another(start):
    arguments = ["--model-impl=transformers", "--tensor-parallel-size=2"]
    normal = {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}
    loading = normal | {"VLLM_FORCE_AOT_LOAD": "1"}  # vLLM then fails instead of compiling.
    answers = []
    for server in (start(False, arguments, **normal), start(True, arguments, **normal)):
        answers.append(server.wait_until_ready().answers())
        server.container.kill()
        assert "note: FAST_START" not in server.log
    server = start(True, arguments, **loading).wait_until_ready()
    assert server.answers() == answers[0] == answers[1]
    server.container.kill()
    loaded = re.findall(r"Worker_TP(\d).*Directly load AOT compilation from path .*/rank_(\d)_0/", server.log)
    assert sorted(loaded) == [("0", "0"), ("1", "1")]

    other = start(True, [*arguments, '--hf-overrides={"rms_norm_eps": 0.1}'], **loading)
    assert other.container.wait(timeout=serving.START_SECONDS)["StatusCode"] == 1
    assert re.search(r"No such file or directory: .*/rank_\d_0/model", other.log)


@pytest.mark.parametrize("victim", ["VLLM::Worker", "VLLM::EngineCor"])
def test_a_crash_ends_the_container_as_in_a_normal_start(start, victim):
    server = start(True, EAGER).wait_until_ready()
    kill = 'for file in $(grep -lx "$0" /proc/[0-9]*/comm); do kill -9 $(basename ${file%/comm}); done'
    server.container.exec_run(["sh", "-c", kill, victim])
    assert server.container.wait(timeout=60)["StatusCode"] == 1
    assert "no stop signal was sent" in server.log


def test_a_worker_that_cannot_start_is_reported(start):
    server = start(True, [*EAGER, "--kv-cache-memory-bytes=1"])
    assert server.container.wait(timeout=300)["StatusCode"] == 1
    assert "ValueError: No available memory for the cache blocks" in server.log


def test_the_servers_module_starts_fast_too(start):
    server = start(True, EAGER, command=["python3", "-u", "-m", API_SERVER]).wait_until_ready()
    assert server.answers()
    assert server.imports == 1
    assert server.container.exec_run(["vllm-health"]).exit_code == 0


def test_gnu_openmp_cannot_be_bound_after_a_fork_so_its_processes_start_anew(start):
    server = start(True, EAGER, LD_PRELOAD="").wait_until_ready()
    assert "this EngineCore imports vLLM itself, because it must start with its own LD_PRELOAD" in server.log
    assert server.answers()
    assert server.imports == 3
