"""The order of a fast start: the imports that all processes share, the forks, and then each one's own imports."""

import gc
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points

from vllm_tools.image.start.fast import FIRST_GPU, ahead, compiled, early, note, settings, spares

# What a spawned engine core or worker imports before it runs any code of a plugin's.
_SHARED = ("vllm.entrypoints.cli.main", "vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_API_SERVER = ("vllm.entrypoints.cli.serve",)
_WORKER = {"cpu": ("vllm.v1.worker.cpu_worker",)}


def _import_ahead(modules: Iterable[str]) -> None:
    """If vLLM needs one that is missing, its own import reports that."""
    for module in modules:
        with suppress(ImportError):
            import_module(module)


def _collect_again() -> None:
    """Frozen objects are not scanned, so their memory also stays shared between the processes."""
    gc.freeze()
    gc.enable()


def _has_plugins() -> bool:
    groups = ("vllm.general_plugins", "vllm.platform_plugins")
    return any(
        not point.module.startswith("vllm.") for group in groups for point in entry_points(group=group)
    )


def _prepare_worker(device: str) -> None:
    # A plugin is loaded before the worker's modules, and may rely on that.
    if not _has_plugins():
        _import_ahead(_WORKER.get(device, ()))


def _prepare_engine(device: str, workers: int) -> None:
    spares.fork(spares.Kind("VllmWorker", workers, partial(_prepare_worker, device)), _collect_again)
    if device == FIRST_GPU and not _has_plugins():
        early.start_engine()


def _import_shared() -> str:
    """Returns what is missing, if anything is."""
    import_transformers = ahead.start()
    import_module("vllm")
    import_transformers()
    try:
        for module in _SHARED:
            import_module(module)
    except ImportError as error:
        return str(error)
    return ""


def _use_compiled_code() -> None:
    for hook, loss in (
        (compiled.load_saved_models, "a saved model may be compiled again"),
        (compiled.skip_unneeded_headers, "Inductor's headers may be compiled again"),
    ):
        try:
            hook()
        except (ImportError, AttributeError) as error:
            note(f"this torch is laid out differently ({error}), so {loss}.")


def prepare(device: str, engines: int, workers: int, is_child: bool) -> None:
    """Returns in the process that called it. The others run what they are given, and exit."""
    settings.watch()
    if missing := _import_shared():
        note(f"this vLLM is laid out differently ({missing}), so it starts normally.")
    else:
        if device == "cpu":
            _use_compiled_code()
        spares.intercept(device)
        if not is_child:
            gc.freeze()
            engine = spares.Kind("EngineCore", engines, partial(_prepare_engine, device, workers))
            spares.fork(engine, _collect_again)
            _import_ahead(_API_SERVER)
    settings.stop_watching()
    _collect_again()
