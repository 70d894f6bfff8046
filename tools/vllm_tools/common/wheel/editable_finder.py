"""Installed in vllm-dev: finds each vllm module in the checkout, or else among the image's built files.

A checkout mounted from the host has no kernels, vendored packages or version module, and gets them this way.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class CheckoutFirst:
    def __init__(self, checkout: str) -> None:
        self.roots = (checkout, os.path.dirname(__file__))

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("vllm."):
            return None
        return PathFinder.find_spec(name, [os.path.join(root, *name.split(".")[:-1]) for root in self.roots])


def install(checkout: str) -> None:
    sys.meta_path.insert(0, CheckoutFirst(checkout))
