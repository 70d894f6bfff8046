"""The process that runs one probe. It appends findings to a file, so those before a crash survive it."""

import faulthandler
import json
import os
import resource
import sys
from importlib import import_module

from vllm_tools.image.verify.doctor.context import Context


def main(module: str, context: str, results: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    with open(results, "w", encoding="utf-8", buffering=1) as stream:
        for finding in import_module(module).probe(Context(*json.loads(context))):
            print(json.dumps(finding._asdict()), file=stream)
    sys.stdout.flush()
    os._exit(0)  # Unloading torch takes a second and proves nothing.
