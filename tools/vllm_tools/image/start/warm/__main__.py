"""Serves with the given arguments, sends the usual requests, and gathers what was compiled."""

import os
import sys

if __name__ == "__main__":
    sys.path[0] = os.path.realpath(__file__).rpartition("/vllm_tools/")[0]
    from vllm_tools.image.start.warm import run
    from vllm_tools.spec import errors

    errors.run(lambda: run.main(sys.argv[1:]))
