"""How a server's end is judged, and what the cgroup says about it."""

import os
import select
import signal
import subprocess
import sys

import pytest

from support.launcher import POD, machine
from vllm_tools.image.start import commands, crash
from vllm_tools.image.start.findings import GIB, message

V2 = {"memory.max": 3 * GIB, "memory.events": "low 0\nmax 9\noom 5\noom_kill 2\noom_group_kill 1"}
V1 = {"memory.limit_in_bytes": 3 * GIB, "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2"}
SUPERVISE = (
    "import sys; from vllm_tools.image.start import init;"
    "sys.exit(init.supervise([sys.executable, '-c', sys.argv[1]], None, lambda status: 50 + status))"
)
SERVER = """
import signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
print(flush=True)
sys.exit(int(input()))
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="the init uses Linux's system calls")


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/", "", V2),
        ("0::/kubepods.slice/pod1/cri-containerd:a", "/kubepods.slice/pod1/cri-containerd:a", V2),
        ("4:memory:/docker/a\n0::/docker/a", "/memory", V1),
        ("4:hugetlb,memory:/docker/a", "/memory/docker/a", V1),
    ],
    ids=["v2", "v2, the host's tree", "v1", "v1, the host's tree"],
)
def test_the_cgroups_limit_and_kills(tmp_path, membership, folder, files):
    files = {f"/sys/fs/cgroup{folder}/{name}": f"{text}\n" for name, text in files.items()}
    system = machine(tmp_path, files | {"/proc/self/cgroup": f"{membership}\n"})
    assert (system.memory_limit(), system.memory_kills()) == (3 * GIB, 2)


def test_the_limit_of_a_slurm_job_is_above_its_task(tmp_path):
    limits = {"": "max", "/job_7": 3 * GIB, "/job_7/step_0": 4 * GIB, "/job_7/step_0/task_0": "max"}
    files = {f"/sys/fs/cgroup/slurm{folder}/memory.max": f"{limit}\n" for folder, limit in limits.items()}
    system = machine(tmp_path, files | {"/proc/self/cgroup": "0::/slurm/job_7/step_0/task_0\n"})
    assert system.memory_limit() == 3 * GIB


def test_no_cgroup(tmp_path):
    system = machine(tmp_path)
    assert (system.memory_limit(), system.memory_kills()) == (None, 0)


@pytest.mark.parametrize(
    ("status", "kills", "limit", "environ", "expected", "pieces"),
    [
        (0, 0, 3 * GIB, {}, 1, ["status 0, and no stop signal", "first error"]),
        (2, 0, 3 * GIB, {}, 2, ["status 2"]),
        (0, 1, 3 * GIB, {}, 137, ["killed 1 process ", "limit is 3.0 GiB", "raise --memory"]),
        (1, 2, 3 * GIB, POD, 1, ["killed 2 processes", "raise resources.limits.memory"]),
        (0, 1, "max", {}, 137, ["no memory limit", "on the host"]),
        (0, 1, 9223372036854771712, POD, 137, ["no memory limit", "resources.requests.memory"]),
    ],
)
def test_status_and_message(tmp_path, status, kills, limit, environ, expected, pieces):
    system = machine(tmp_path, {"/sys/fs/cgroup/memory.max": f"{limit}\n"})
    code, finding = crash.explain(status, kills, system, environ)
    assert code == expected
    assert all(piece in message(finding) for piece in pieces), finding
    assert ("memory" in message(finding)) == bool(kills)


@pytest.fixture
def supervised():
    command = [sys.executable, "-c", SUPERVISE, SERVER]
    environ = os.environ | {"PYTHONPATH": commands.TOOLS}
    with subprocess.Popen(command, env=environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


@linux
@pytest.mark.parametrize("status", [0, 3])
def test_an_end_with_no_signal_is_reported(supervised, status):
    supervised.communicate(f"{status}\n".encode())
    assert supervised.returncode == 50 + status


@linux
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 0), ("SIGUSR2", 140), ("SIGUSR1", 50)])
def test_only_a_signal_that_asks_for_the_end_excuses_it(supervised, name, status):
    supervised.send_signal(signal.Signals[name])
    assert supervised.wait(60) == status


@linux
def test_killing_the_launcher_kills_the_server(supervised):
    supervised.kill()
    # The server holds the other end of the pipe for as long as it lives.
    assert select.select([supervised.stdout], [], [], 60)[0]
    assert supervised.stdout.read() == b""
