"""Makes the user and the empty environment, and installs uv from its hashed requirement with Debian's pip."""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from vllm_tools import errors
from vllm_tools.build import VENV, index, network


def main() -> None:
    network.configure()
    venv.create(VENV, symlinks=True)
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check"]
        options = [
            "--root-user-action=ignore",
            "--retries=2",
            "--no-deps",
            "--require-hashes",
            "--target",
            scratch,
        ]
        # With its own trust store, this pip cannot reach a TLS index that is named by its IP address.
        options.append("--use-deprecated=legacy-certs")
        environment = os.environ | {"PYTHONPATH": index.pip_wheel()}
        if subprocess.run([*pip, *options, "-r", sys.argv[1]], env=environment).returncode:
            raise errors.ToolError("pip could not install uv", "see pip's message above", code="step-failed")
        shutil.move(Path(scratch, "bin/uv"), "/usr/local/bin/uv")
    subprocess.run(["uv", "--version"], check=True)
    with open("/etc/passwd", "a") as users:
        users.write("vllm:x:2000:0:vLLM:/home/vllm:/bin/bash\n")
    subprocess.run(["install", "--directory", "--mode=1777", "/cache", "/home/vllm"], check=True)


if __name__ == "__main__":
    errors.run(main)
