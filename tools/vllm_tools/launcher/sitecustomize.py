"""Run by every Python process of the image, through a link at /etc/python3.13/sitecustomize.py.

It covers the commands that bypass the launcher: it hands a server such as
`python3 -m vllm.entrypoints.openai.api_server` over to it, and keeps the caches of any other program under /cache.
"""

import os
import sys


def _hook() -> None:
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__)))))
    try:
        from vllm_tools.launcher import caches, commands, system
    finally:
        del sys.path[0]
        # A program must be able to import a vllm_tools of its own, such as the copy that the doctor brings.
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm_tools"]:
            del sys.modules[name]

    if system.switched_on(os.environ.get("SKIP_SITECUSTOMIZE", "")):
        return
    # The start-up checks describe the image's own vLLM, not one in another virtual environment.
    unlaunched = sys.prefix == system.VENV and commands.LAUNCHED not in os.environ
    command = [f"{system.VENV}/bin/python", *sys.orig_argv[1:]]
    if unlaunched and commands.python_server(command) is not None:
        launcher = f"{commands.TOOLS}/bin/vllm-entrypoint"
        os.execv(launcher, [launcher, *command])
    caches.configure()


_hook()
