"""Makes the user and the empty environment, and takes uv out of its wheel."""

import subprocess
import venv
import zipfile

from vllm_tools.common import UV, VENV
from vllm_tools.steps import FILES, STEP


def main() -> None:
    venv.create(VENV, symlinks=True)
    with zipfile.ZipFile(next((STEP / FILES).glob("uv-*.whl"))) as wheel:
        UV.write_bytes(wheel.read(next(name for name in wheel.namelist() if name.endswith("/scripts/uv"))))
    UV.chmod(0o755)
    with open("/etc/passwd", "a") as users:
        users.write("vllm:x:2000:0:vLLM:/home/vllm:/bin/bash\n")
    subprocess.run(["install", "--directory", "--mode=1777", "/cache", "/home/vllm"], check=True)
