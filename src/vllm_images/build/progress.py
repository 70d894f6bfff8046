"""Runs buildx, keeps its whole log in the state folder, and shows only what is happening now."""

import os
import re
import subprocess
import sys
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from rich.status import Status
from rich.text import Text

from vllm_images import paths, ui
from vllm_images.credentials import redact

LOGS_KEPT = 20
HEARTBEAT = 20
WORTH_A_LINE = 2.0


@dataclass
class Step:
    title: str
    lines: deque[str] = field(default_factory=lambda: deque(maxlen=400))


@dataclass
class Log:
    """Follows BuildKit's plain progress output."""

    path: Path
    steps: dict[str, Step] = field(default_factory=dict)
    failed: Step | None = None
    closing: list[str] = field(default_factory=list)
    activity: str = "starting"

    def read(self, line: str) -> str | None:
        """Returns a message when the line is worth one."""
        if not (match := re.match(r"#(\d+) (.*)", line)):
            self.closing.append(line)
            return None
        number, text = match.groups()
        step = self.steps.setdefault(number, Step(_title(text)))
        if done := re.fullmatch(r"DONE ([\d.]+)s", text):
            return f"  {step.title}: {float(done[1]):.0f} s" if float(done[1]) >= WORTH_A_LINE else None
        if text.startswith("ERROR") and "context canceled" not in text:
            self.failed = self.failed or step
        elif output := re.match(r"\d+\.\d+ (.*)", text):
            step.lines.append(output[1])
            self.activity = f"{step.title}: {output[1][:90]}"
            if output[1].startswith("note: "):
                return f"  {output[1]}"
        elif text not in ("...", "CACHED"):
            self.activity = step.title
        return None


def _title(header: str) -> str:
    if not (stage := re.match(r"\[(?:\S+/\S+ )?([\w-]+) +\d+/\d+\] (\w+)", header)):
        return header[:60]
    if " vllm-gate --device " in header:
        return "gate"
    command = re.search(r" /step/([\w.-]+)(?: (\w[\w-]*))?", header)
    if command and command[1] == "apt.sh":
        return f"{stage[1]} (Debian packages)"
    if command and command[1] == "download":
        return f"download {stage[1].removesuffix('-files')}"
    return " ".join(filter(None, command.groups())) if command else stage[1]


def _new_log() -> Log:
    folder = paths.state_dir() / "logs"
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("build-*.log"))[:-LOGS_KEPT]:
        old.unlink(missing_ok=True)
    return Log(folder / f"build-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log")


def follow(command: list[str], environment: dict[str, str], verbose: bool) -> tuple[int, Log]:
    log = _new_log()
    status = (
        Status(Text(log.activity), console=ui.console) if ui.console.is_terminal and not verbose else None
    )
    process = subprocess.Popen(
        command,
        env=environment | {"BUILDKIT_PROGRESS": "plain"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    last_said = time.monotonic()
    with process, log.path.open("a", buffering=1) as file, status or nullcontext():
        try:
            for line in map(redact, process.stdout or ()):
                file.write(line)
                message = log.read(line.rstrip("\n"))
                if verbose:
                    sys.stderr.write(line)
                elif message or (not status and time.monotonic() - last_said > HEARTBEAT):
                    ui.say(message or f"  ... {log.activity}")
                    last_said = time.monotonic()
                if status:
                    status.update(Text(log.activity, no_wrap=True, overflow="ellipsis"))
        except BaseException:
            process.terminate()
            raise
    return process.returncode, log
