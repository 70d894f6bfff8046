"""What the build steps share. A change to a module that `steps.install` imports rebuilds every layer."""

from pathlib import Path

VENV = Path("/opt/venv")
LOCK_DIR = Path("/opt/vllm-images/lock")
UV = Path("/usr/local/bin/uv")
