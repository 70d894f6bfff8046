"""Runs what Python would have run: `python THIS DEVICE ENGINES WORKERS (SCRIPT | -m MODULE | -c CODE) ARGUMENTS`."""

import gc
import os
import runpy
import sys
from contextlib import suppress


def main(device: str, engines: str, workers: str, program: str, *words: str) -> None:
    gc.disable()  # The imports make millions of objects that stay, and hardly any garbage.
    sys.path.insert(0, os.path.realpath(__file__).rpartition("/vllm_tools/")[0])
    from vllm_tools.image.start.fast import server

    del sys.path[0]
    if not sys.flags.safe_path:
        sys.path[0] = {"-m": os.getcwd(), "-c": ""}.get(program, os.path.dirname(os.path.realpath(program)))
    sys.argv = [program, *words[program in ("-m", "-c") :]]
    if program not in ("-m", "-c"):
        with suppress(OSError), open("/proc/self/comm", "w") as name:  # For `ps` and `pkill`.
            name.write(os.path.basename(program))
    server.prepare(device, int(engines), int(workers), is_child=program == "-c")
    if program == "-c":
        exec(words[0], {})
    elif program == "-m":
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
