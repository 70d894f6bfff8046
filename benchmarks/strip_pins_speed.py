"""Time strip_pins.py as a whole process on hashed locks of 8,000 and 80,000 lines.

Targets: 0.2 s for the small lock, at most ten times its time for the large one, under 100 MB.
CPU time is shown beside wall time because it moves less on a busy machine. Linux only.
"""

import hashlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

TOOL = Path(__file__).resolve().parents[1] / "tools/strip_pins.py"
RUNS = 15
LINES_PER_ENTRY = 20  # as in vLLM's test locks


def write_lock(path: Path, lines: int) -> None:
    count = lines // LINES_PER_ENTRY
    with path.open("w") as lock:
        for index in range(count):
            name = "triton" if index == count // 2 else f"package-{index}"
            marker = " ; platform_machine == 'x86_64'" if index % 10 == 0 else ""
            digests = (
                hashlib.sha256(f"{index}.{n}".encode()).hexdigest() for n in range(LINES_PER_ENTRY - 2)
            )
            parts = [f"{name}==1.{index}.0{marker}", *(f"--hash=sha256:{digest}" for digest in digests)]
            lock.write(" \\\n    ".join(parts) + "\n    # via vllm\n")


def run_once(arguments: list[str]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of one Python process."""
    quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    started = time.perf_counter()
    pid = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ, file_actions=quiet)
    _, status, usage = os.wait4(pid, 0)
    if status:
        sys.exit(f"failed: python {' '.join(arguments)}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def measure(label: str, arguments: list[str]) -> None:
    wall, cpu, memory = zip(*(run_once(arguments) for _ in range(RUNS)), strict=True)
    print(f"{label:<26}{statistics.median(wall):8.3f}{statistics.median(cpu):8.3f}{max(memory):9.0f}")


def main() -> None:
    print(f"{f'median of {RUNS} runs':<26}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    measure("importing packaging alone", ["-c", "import packaging.requirements"])
    with tempfile.TemporaryDirectory() as folder:
        lock, output = Path(folder, "lock.txt"), Path(folder, "out.txt")
        for lines in (8_000, 80_000):
            write_lock(lock, lines)
            measure(f"{lines:,} lines", [str(TOOL), str(lock), "--drop", "triton", "-o", str(output)])
            if output.read_bytes().count(b"\n") != lines - LINES_PER_ENTRY:
                sys.exit("the tool did not drop exactly one entry")


if __name__ == "__main__":
    main()
