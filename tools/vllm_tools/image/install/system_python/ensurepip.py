"""Gives a new virtual environment Debian's pip. `python3 -m venv` runs a copy of this file as `python -m ensurepip`.

Debian has the whole module in python3-venv, which overwrites the copy.
"""

import glob
import os
import sys

if __name__ == "__main__":
    wheel = max(glob.glob("/usr/share/python-wheels/pip-*.whl"))
    command = [sys.executable, "-I", f"{wheel}/pip", "install", "--isolated", "--no-cache-dir", "--no-index"]
    os.execve(
        sys.executable,
        [*command, f"--find-links={wheel}", "pip"],
        os.environ | {"PIP_CONFIG_FILE": os.devnull},
    )
