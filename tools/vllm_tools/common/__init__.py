"""What the host, the build steps and the image all use."""

from pathlib import Path

VENV = Path("/opt/venv")
LOCK_DIR = Path("/opt/vllm-images/lock")
UV = Path("/usr/local/bin/uv")
# The parts of vllm_tools that an image holds.
SHIPPED = ("vllm_tools/spec", "vllm_tools/common", "vllm_tools/image")
