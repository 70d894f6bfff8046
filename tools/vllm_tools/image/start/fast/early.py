"""What the engine core of a server with one GPU does while the API server reads its arguments and its tokenizer."""

import gc
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from vllm_tools.image.start.fast import FIRST_GPU, note

# Some of these start CUDA, so they cannot be imported before the fork.
_MODULES = (
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.compilation.backends",
    "flashinfer",
)


def start_engine() -> None:
    try:
        torch, triton = import_module("torch"), import_module("triton.runtime.cache")
        with ThreadPoolExecutor() as pool:
            # Both mostly wait: one for the driver's context, and one for the hash of Triton's libraries.
            jobs = [pool.submit(torch.cuda.synchronize, FIRST_GPU), pool.submit(triton.triton_key)]
            for module in _MODULES:
                import_module(module)
        for job in jobs:
            job.result()
    except Exception as error:  # If vLLM needs what failed here, it reports that itself.
        note(f"the engine core could not start early ({error!r}).")


def keep_imports_frozen() -> None:
    """vLLM thaws all objects after capturing CUDA graphs, and each later collection scans the imports for a second.

    So until the engine core has started, nothing more is frozen and nothing is thawed. All that it makes is collected.
    """
    core = import_module("vllm.v1.engine.core")
    finish, plain = core.freeze_gc_heap, {"freeze": gc.freeze, "unfreeze": gc.unfreeze}
    if "freeze_gc_heap" not in core.EngineCore.__init__.__code__.co_names:
        raise AttributeError("the engine core does not freeze its objects")

    def restore_and_finish() -> None:
        vars(gc).update(plain)
        finish()

    vars(core)["freeze_gc_heap"] = restore_and_finish
    vars(gc).update(dict.fromkeys(plain, lambda: None))
