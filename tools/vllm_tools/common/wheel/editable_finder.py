"""Installed in vllm-dev: finds each vllm module in the checkout, or else among the image's built files.

A checkout mounted from the host has no kernels, vendored packages or version module, and gets them this way.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

WORKSPACE = "/workspace/vllm"
# The same files by a second name, which no volume on /workspace hides.
SOURCE_TREE = "/usr/src/vllm"


def checkout() -> str:
    """A wrong folder that is mounted as the checkout must fail, and not run the image's code unnoticed."""
    return WORKSPACE if os.path.isdir(f"{WORKSPACE}/vllm") or os.path.ismount(WORKSPACE) else SOURCE_TREE


class CheckoutFirst:
    def __init__(self, folder: str) -> None:
        self.roots = (folder, os.path.dirname(__file__))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("vllm."):
            return None
        return PathFinder.find_spec(name, [os.path.join(root, *name.split(".")[:-1]) for root in self.roots])


def install() -> None:
    if (folder := checkout()) not in sys.path:
        sys.path.append(folder)
    sys.meta_path.insert(0, CheckoutFirst(folder))
