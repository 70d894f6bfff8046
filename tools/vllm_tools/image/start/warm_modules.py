"""Makes FlashInfer load the modules that `warm` stored. Its ninja would build a copied module again."""

import glob
import os
import sys
from importlib import import_module

from vllm_tools.image.start.warm import MODULES


def offer() -> None:
    """Add them to its prebuilt modules. They lie in the workspace of this FlashInfer and these GPUs."""
    base = glob.escape(os.environ.get("FLASHINFER_WORKSPACE_BASE", os.devnull))
    if not glob.glob(f"{base}/.cache/flashinfer/*/*/{MODULES}"):
        return
    try:
        env = import_module("flashinfer.jit.env")
        folder = env.FLASHINFER_WORKSPACE_DIR / MODULES
        stored = env.AOTProvider(
            provider_id=MODULES,
            distribution="vllm-images warm",
            version=env.flashinfer_version,
            jit_cache_dir=folder,
            cuda_architectures=frozenset(f"sm{target}" for target in folder.parent.name.split("_")),
            modules=frozenset(module.name for module in folder.glob("*")),
        )
        vars(env)["FLASHINFER_AOT_PROVIDERS"] += (stored,)
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        message = f"this FlashInfer is laid out differently ({error!r}), so it compiles its modules again."
        print(f"vllm-images: note: {message}", file=sys.stderr)
