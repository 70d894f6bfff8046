"""The machine as the container sees it. Every Python start imports this, so it imports little."""

import os
import sys

VENV = "/opt/venv"
SITE = f"{VENV}/lib/python3.{sys.version_info.minor}/site-packages"
# Where the official images have vLLM's chat templates and scripts.
EXAMPLES = "/vllm-workspace/examples"


class System:
    """Reads /proc and /sys below `root`."""

    def __init__(self, root: str = "") -> None:
        self.root = root

    def read(self, path: str, size: int = -1) -> str:
        """The file's text, or "" where the kernel or the sandbox does not offer it."""
        try:
            with open(self.root + path, "rb") as file:
                return os.fsdecode(file.read(size))
        except OSError:
            return ""

    def cpu(self) -> dict[str, str]:
        """The first processor's fields. The rest is left unread: it is slow on a large machine."""
        return _fields(self.read("/proc/cpuinfo", 8192).partition("\n\n")[0])

    def cpu_flags(self) -> set[str]:
        cpu = self.cpu()
        return set(cpu.get("flags", cpu.get("Features", "")).split())

    def cores(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))

    def cgroups(self, controller: str, v2: str, v1: str) -> list[str]:
        """The texts of a file of this container's cgroup and those above it. v2 and v1 are the file's two names."""
        lines = (line.split(":", 2) for line in self.read("/proc/self/cgroup").splitlines())
        paths = {name: path for _, names, path in lines for name in names.split(",")}
        files = []
        # Usually only our own cgroup is mounted, at the top. A privileged pod or Apptainer sees the whole tree.
        for top, path, name in (
            ("", paths.get("", ""), v2),
            (f"/{controller}", paths.get(controller, ""), v1),
        ):
            parts = path.rstrip("/").split("/")
            files += [f"{top}{'/'.join(parts[:depth])}/{name}" for depth in range(len(parts), 0, -1)]
        return [text.strip() for file in files if (text := self.read(f"/sys/fs/cgroup{file}"))]

    def cgroup(self, controller: str, v2: str, v1: str) -> str:
        return next(iter(self.cgroups(controller, v2, v1)), "")

    def cpu_quota(self) -> float | None:
        """The cgroup's CPU limit in cores."""
        # cgroup v2 has both numbers in one file.
        quota = self.cgroup("cpu", "cpu.max", "cpu.cfs_quota_us").partition(" ")[0]
        period = self.cgroup("cpu", "cpu.max", "cpu.cfs_period_us").rpartition(" ")[2]
        return int(quota) / int(period) if quota.isdigit() else None

    def memory_limit(self) -> int | None:
        """The lowest limit in bytes. Slurm limits the job, which is some cgroups above its tasks."""
        limits = self.cgroups("memory", "memory.max", "memory.limit_in_bytes")
        # cgroup v1 writes "no limit" as a number just under 2**63.
        return min((int(limit) for limit in limits if limit.isdigit() and int(limit) < 1 << 62), default=None)

    def memory(self) -> tuple[int, int]:
        """Total and available bytes: the host's, cut down to the cgroup's limit. Zero when unknown."""
        fields = _fields(self.read("/proc/meminfo"))
        total, available = (
            int(fields.get(key, "0").split()[0]) << 10 for key in ("MemTotal", "MemAvailable")
        )
        limit = self.memory_limit() or total
        return min(total, limit), min(available, limit)

    def memory_kills(self) -> int:
        """How many of the cgroup's processes the kernel has killed for lack of memory."""
        lines = self.cgroup("memory", "memory.events", "memory.oom_control").splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))

    def process(self, pid: str) -> dict[str, str]:
        return _fields(self.read(f"/proc/{pid}/status"))

    def mount_points(self) -> set[str]:
        lines = self.read("/proc/self/mountinfo").split("\n")
        return {line.split(" ")[4].replace("\\040", " ") for line in lines if line} - {"/"}


def switched_on(value: str) -> bool:
    """Whether one of the launcher's own switches has a value that turns it on."""
    return value.lower() not in ("", "0", "false", "no", "off")


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def nearest_existing(path: str) -> str:
    """Links are followed first, so one that leads nowhere gives the place where its way ends."""
    path = os.path.realpath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def writable(folder: str) -> bool:
    """Whether files can be made in this folder, once it has been created."""
    existing = nearest_existing(folder)
    return os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)
