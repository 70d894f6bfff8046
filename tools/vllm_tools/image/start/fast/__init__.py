"""FAST_START=1: vLLM is imported once, and a compiled model is loaded instead of being compiled again.

The launcher imports this file, so it imports little. docs/fast-start.md describes the method.
"""

import os
import sys

VARIABLE = "FAST_START"
FIRST_GPU = "cuda:0"
PROGRAM = os.path.join(os.path.dirname(os.path.realpath(__file__)), "__main__.py")


def note(message: str) -> None:
    print(f"vllm-images: note: {VARIABLE}: {message}", file=sys.stderr, flush=True)
