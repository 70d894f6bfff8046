"""Run by every Python process of the image, through a link at /etc/python3.13/sitecustomize.py.

It covers the commands that bypass the launcher: it hands a server such as
`python3 -m vllm.entrypoints.openai.api_server` over to it, and keeps the caches of any other program under /cache.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow down every Python start.
if TYPE_CHECKING:
    from typing import Any

# vLLM, and the libraries that a script may import before it and that choose their cache folder at once.
_COMPILERS = ("vllm", "flashinfer", "numba")


def _take_tools() -> "dict[str, Any]":
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "vllm_tools"}


def _load(*names: str) -> "Any":
    """Leaves no trace, since a program may have a vllm_tools of its own, such as the copy that the doctor brings."""
    theirs = _take_tools()
    sys.path.insert(0, os.path.realpath(__file__).rpartition("/vllm_tools/")[0])
    try:
        return __import__("vllm_tools.image.start", fromlist=names)
    finally:
        del sys.path[0]
        _take_tools()
        sys.modules.update(theirs)


class _Watcher:
    """Finds no module. It is asked at each import, so only a program that may compile pays for the code's key."""

    def __init__(self, commands: "Any") -> None:
        self.commands, self.keyed = commands, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _COMPILERS and not self.keyed:
            self.keyed = True
            # The processes of one engine must agree, and any other program may have code of its own.
            is_child = self.commands.LAUNCHED in os.environ or sys.orig_argv[-1] == "--multiprocessing-fork"
            if not (is_child and self.commands.CODE_KEY in os.environ):
                given = " ".join(sys.orig_argv) if sys.argv[:1] == ["-c"] else ""
                _load("code_caches").code_caches.enter(sys.path[:], given)
        if name == "vllm.compilation":
            _load("code_caches").code_caches.add_factor()
        elif name == "flashinfer.jit.core":
            _load("warm_modules").warm_modules.offer()
        elif name == "vllm.v1.attention.backends.flashinfer":
            _load("cubin_host").cubin_host.spare()


def _hook() -> None:
    launcher = _load("caches", "commands", "system")
    commands, system = launcher.commands, launcher.system
    if system.switched_on(os.environ.get("SKIP_SITECUSTOMIZE", "")):
        return
    folder = system.VENV if sys.prefix == sys.base_prefix else sys.prefix
    command = [f"{folder}/bin/python", *sys.orig_argv[1:]]
    unlaunched = system.SITE in sys.path and commands.LAUNCHED not in os.environ
    if (
        unlaunched
        and commands.python_server(command) is not None
        and (folder == system.VENV or _load("on_top").on_top.has_our_vllm(folder))
    ):
        entrypoint = f"{commands.TOOLS}/bin/vllm-entrypoint"
        os.execv(entrypoint, [entrypoint, *command])
    launcher.caches.configure()
    sys.meta_path.insert(0, _Watcher(commands))


_hook()
