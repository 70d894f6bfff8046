"""Saves the checkout's interface as the released one. `images.toml` is kept by hand."""

from released import SNAPSHOT, interface
from vllm_images.engine import connect
from vllm_images.paths import CONTEXT

lists = {"names.txt": interface.without_engine(CONTEXT), "bake.txt": interface.bake(CONTEXT, connect())}
for file, names in lists.items():
    (SNAPSHOT / file).write_text("".join(f"{name}\n" for name in sorted(names)))
