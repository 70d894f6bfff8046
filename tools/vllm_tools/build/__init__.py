"""Installs one slice of a lock into the environment. A change here rebuilds every layer, so keep it small."""

from pathlib import Path

VENV = Path("/opt/venv")
LOCK_DIR = Path("/opt/vllm-images/lock")
