"""The machine as the container sees it. Every Python start imports this, so it imports little."""

import os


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

    def cpu_quota(self) -> float | None:
        """The cgroup's CPU limit in cores."""
        words = self.read("/sys/fs/cgroup/cpu.max").split() or [
            self.read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
        ]
        return int(words[0]) / int(words[1]) if words[0].isdigit() else None

    def memory(self) -> tuple[int, int]:
        """Total and available bytes: the host's, cut down to the cgroup's limit. Zero when unknown."""
        fields = _fields(self.read("/proc/meminfo"))
        total, available = (
            int(fields.get(key, "0").split()[0]) << 10 for key in ("MemTotal", "MemAvailable")
        )
        limit = self.read("/sys/fs/cgroup/memory.max") or self.read(
            "/sys/fs/cgroup/memory/memory.limit_in_bytes"
        )
        if limit.strip().isdigit():
            return min(total, int(limit)), min(available, int(limit))
        return total, available

    def mount_points(self) -> set[str]:
        lines = self.read("/proc/self/mountinfo").split("\n")
        return {line.split(" ")[4] for line in lines if line} - {"/"}


def _fields(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def nearest_existing(path: str) -> str:
    path = os.path.abspath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def writable(folder: str) -> bool:
    """Whether files can be made in this folder, once it has been created."""
    existing = nearest_existing(folder)
    return os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)
