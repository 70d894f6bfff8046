"""The order of a fast start: the imports that all processes share, the forks, and then each one's own imports."""

import gc
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points

from vllm_tools.image.start.fast import RELEASES, ahead, compiled, note, settings, spares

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


def _import_shared(device: str) -> str:
    """Returns what makes this vLLM an unknown one, if anything does."""
    import_transformers = ahead.start()
    version = getattr(import_module("vllm"), "__version__", "with no version")
    import_transformers()
    if version.partition("+")[0] not in RELEASES:
        return f"vLLM {version} is not among the known releases ({', '.join(RELEASES)})"
    try:
        for module in _SHARED:
            import_module(module)
        if device == "cpu":
            compiled.load_saved_models()
            compiled.skip_unneeded_headers()
    except (
        ImportError,
        AttributeError,
    ) as error:  # A checkout has the version of the release that it was built as.
        return f"this vLLM or its torch is not laid out like release {version} ({error})"
    return ""


def prepare(device: str, engines: int, workers: int, is_child: bool) -> None:
    """Returns in the process that called it. The others run what they are given, and exit."""
    settings.watch()
    if unknown := _import_shared(device):
        note(f"{unknown}, so it starts normally.")
    else:
        spares.intercept(device)
        if not is_child:
            gc.freeze()
            worker = spares.Kind("VllmWorker", workers, partial(_prepare_worker, device))
            engine = spares.Kind("EngineCore", engines, partial(spares.fork, worker, _collect_again))
            spares.fork(engine, _collect_again)
            _import_ahead(_API_SERVER)
    settings.stop_watching()
    _collect_again()
