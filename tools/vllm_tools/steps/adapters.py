"""The build step that gets the adapters' files, as the model's step gets the model's.

The `adapters` context has a folder for each name, with the adapter's files, or its lock, or both, or it has none.
"""

import json
import shutil
from pathlib import Path

from vllm_tools.common.model import lora
from vllm_tools.common.model.contents import bad_model
from vllm_tools.common.model.wanted import ADAPTER
from vllm_tools.steps import OUT, read_slice
from vllm_tools.steps.model import DOWNLOADS, take

CONTEXT = Path("/adapters")
# The Hub's NAME@COMMIT of each adapter. No adapter's name has a plus sign.
SOURCES = "+sources.json"


def main() -> None:
    asked, sources = read_slice(), {}
    for kept in DOWNLOADS.iterdir():
        if kept.name not in asked:
            shutil.rmtree(kept)
    for name, source in asked.items():
        with lora.naming(name):
            if not (source or any((CONTEXT / name).glob("*"))):
                raise bad_model(
                    f"the `adapters` context has no folder {name} with its files",
                    f"add --build-context adapters=DIR, with the files in DIR/{name}, or write {name}=OWNER/REPOSITORY",
                )
            locked = take(source, ADAPTER, CONTEXT / name, DOWNLOADS / name, OUT / name)
        sources[name] = f"{locked.name}@{locked.commit}" if locked else ""
    (OUT / SOURCES).write_text(json.dumps(sources))
