"""Guards pip however it is started, and whichever version the user has installed since.

The image has a copy of this file in vLLM's environment, where a .pth file imports it in every Python process.
It does nothing until pip loads the module of a command that changes packages, or `python -m` runs pip or venv.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow down every Python start.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_ROOT = os.path.realpath(__file__).rpartition("/opt/venv/")[0]
_SYSTEM_CA = "/etc/ssl/certs/ca-certificates.crt"
_RUNNERS = ("-m", "/__pip-runner__.py")  # `pip --python` starts the second.
_COMMANDS = {"pip._internal.commands.install": "install", "pip._internal.commands.uninstall": "uninstall"}


class PipFinder:
    def find_spec(
        self, name: str, path: "list[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        # The image sets this variable, and it would win over pip's own --cert. pip trusts that file anyway.
        if name == "pip._internal.cli.main" and os.environ.get("REQUESTS_CA_BUNDLE") == _SYSTEM_CA:
            del os.environ["REQUESTS_CA_BUNDLE"]
        # As with uv's --system, the system's Python stands for vLLM's.
        if name == "pip.__main__" and sys.argv[0].endswith(_RUNNERS) and sys.prefix == sys.base_prefix:
            os.execv(python := f"{_ROOT}/opt/venv/bin/python", [python, *sys.orig_argv[1:]])
        if name == "venv.__main__" and "--clear" in sys.argv:
            _load("venv_guard").check(sys.argv[1:], _ROOT or "/")
        if name not in _COMMANDS:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader = _GuardingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _GuardingLoader:
    def __init__(self, loader: object) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self.loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self.loader.exec_module(module)  # type: ignore[attr-defined]
        _load("pip_guard").guard(module, _COMMANDS[module.__name__], _ROOT or "/")


def _load(name: str) -> "ModuleType":
    sys.path.insert(0, f"{_ROOT}/opt/vllm-images")
    try:
        return __import__(f"vllm_tools.image.install.guard.{name}", fromlist=["*"])
    finally:
        del sys.path[0]


def add_finder() -> None:
    # Python may read a virtual environment's .pth files twice.
    if not any(isinstance(finder, PipFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, PipFinder())  # type: ignore[arg-type]
