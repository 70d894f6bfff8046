"""Runs vllm-add on the WITH argument, before vLLM is installed."""

import sys

from vllm_tools import errors
from vllm_tools.add.cli import main
from vllm_tools.build import STEP


def add() -> None:
    sys.argv[1:] = [
        f"--facts={STEP}/image.json",
        "--no-gate",
        "-r",
        f"{STEP}/with.txt",
    ]
    try:
        main()
    except errors.ToolError as error:
        error.code = error.code or "addition-refused"
        raise


if __name__ == "__main__":
    errors.run(add)
