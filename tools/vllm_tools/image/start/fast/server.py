"""The order of a fast start: the imports that all processes share, the forks, and then each one's own imports."""

import gc
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points

from vllm_tools.image.start.fast import (
    FIRST_GPU,
    ahead,
    compiled,
    early,
    note,
    routing,
    settings,
    spares,
    traced,
)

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
        gc.freeze()
        _install(early.keep_imports_frozen, "vLLM's garbage collections take longer")


def _install(hook: Callable[[], None], loss: str) -> None:
    try:
        hook()
    except (ImportError, AttributeError) as error:
        note(f"a package is laid out differently ({error}), so {loss}.")


def _import_shared(device: str) -> str:
    """Returns what is missing, if anything is."""
    import_transformers = ahead.start()
    import_module("vllm")
    import_transformers()
    if device != "cpu":
        _install(routing.share_kernels, routing.LOSS)
    try:
        for module in _SHARED:
            import_module(module)
    except ImportError as error:
        return str(error)
    return ""


def prepare(device: str, engines: int, workers: int, is_child: bool) -> None:
    """Returns in the process that called it. The others run what they are given, and exit."""
    settings.watch()
    if missing := _import_shared(device):
        note(f"this vLLM is laid out differently ({missing}), so it starts normally.")
    else:
        _install(traced.save_models, "a model of the Transformers backend is traced at each start")
        if device == "cpu":
            _install(compiled.load_saved_models, "a saved model may be compiled again")
            _install(compiled.skip_unneeded_headers, "Inductor's headers may be compiled again")
        spares.intercept(device)
        if not is_child:
            gc.freeze()
            engine = spares.Kind("EngineCore", engines, partial(_prepare_engine, device, workers))
            spares.fork(engine, _collect_again)
            _import_ahead(_API_SERVER)
    settings.stop_watching()
    _collect_again()
