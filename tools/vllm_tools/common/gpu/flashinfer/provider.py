"""Installed as the module `flashinfer_jit_cache`, which FlashInfer asks for precompiled modules.

FlashInfer takes those that suit the GPU, and compiles the others as usual. Its own folder for precompiled modules
would not do, since it loads those on any GPU. The real flashinfer-jit-cache comes earlier on the path, and so wins.
"""

from pathlib import Path
from types import SimpleNamespace

_HOME = Path(__file__).parent
# FlashInfer ignores the modules, with a warning, once its own version is another.
__version__ = (_HOME / "VERSION").read_text().strip()


def get_jit_cache_providers() -> list[SimpleNamespace]:
    return [
        SimpleNamespace(
            provider_id=folder.name,
            distribution=f"vllm-images --gpu {folder.name}",
            version=__version__,
            jit_cache_dir=folder,
            cuda_architectures=[folder.name],
            modules=[module.name for module in folder.iterdir()],
        )
        for folder in sorted(_HOME.glob("sm*"))
    ]
