"""What the host, the build steps and the image all use."""

from pathlib import Path

VENV = Path("/opt/venv")
LOCK_DIR = Path("/opt/vllm-images/lock")
UV = Path("/usr/local/bin/uv")
# The parts of vllm_tools that an image holds.
SHIPPED = ("spec", "common", "image")
