"""Gives a process that was forked early the settings that a newly spawned one would inherit.

Libraries read some variables once, when they are imported. If vLLM has changed one of those since, and there is
no known way to apply it afterwards, the process cannot stand in for a new one.
"""

import ctypes
import os
import resource
import signal
import sys
from importlib import import_module
from typing import NamedTuple

# Native code may read these when it is loaded, which Python cannot see.
_NATIVE = (
    *("LD_", "PYTHON", "PYTORCH_", "MALLOC_", "TCMALLOC_", "GLIBC_", "CUDA_", "CUBLAS"),
    *("OMP_", "KMP_", "GOMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_"),
)
_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_CORE, resource.RLIMIT_MEMLOCK, resource.RLIMIT_STACK)
_OMP_PAUSE_HARD = 2

_read: set[str] = set()
_get = type(os.environ).__getitem__


class Settings(NamedTuple):
    variables: dict[str, str]
    limits: dict[int, tuple[int, int]]
    cores: set[int]
    blocked_signals: set[int]


def watch() -> None:
    """Record the names of the variables that Python code reads from now on."""

    def recording(environ: "os._Environ[str]", name: str) -> str:
        _read.add(name)
        return _get(environ, name)

    type(os.environ).__getitem__ = recording  # type: ignore[method-assign]


def stop_watching() -> None:
    type(os.environ).__getitem__ = _get  # type: ignore[method-assign]


def current() -> Settings:
    limits = {limit: resource.getrlimit(limit) for limit in _LIMITS}
    return Settings(
        dict(os.environ), limits, os.sched_getaffinity(0), signal.pthread_sigmask(signal.SIG_BLOCK, [])
    )


def adopt(settings: Settings, inherited: dict[str, str]) -> list[str]:
    """Apply the settings, and return the variables that came too late.

    What this process's own imports have added to the `inherited` variables stays, since they will not run again.
    """
    stop_watching()
    untouched = {name for name in os.environ if settings.variables.get(name) == inherited.get(name)}
    variables = settings.variables | {name: os.environ[name] for name in untouched}
    changed = {name for name, _ in variables.items() ^ os.environ.items()}
    # setproctitle finds the command line by way of the first variable, so it has to look before that moves.
    import_module("setproctitle").getproctitle()
    os.environ.clear()
    os.environ.update(variables)
    for limit, values in settings.limits.items():
        resource.setrlimit(limit, values)
    os.sched_setaffinity(0, settings.cores)
    signal.pthread_sigmask(signal.SIG_SETMASK, settings.blocked_signals)
    late = {name for name in changed if name in _read or name.startswith(_NATIVE)}
    late -= _restart_openmp(late)
    late -= _set_torch_threads(late)
    late -= _set_inductor_threads(late)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    return sorted(late)


def _restart_openmp(late: set[str]) -> set[str]:
    """Intel's OpenMP reads its variables again after a hard pause. GNU's reads them only when it is loaded."""
    names = {name for name in late if name.startswith("KMP_") or name == "OMP_NUM_THREADS"}
    if not names or "libiomp" not in os.environ.get("LD_PRELOAD", ""):
        return set()
    process = ctypes.CDLL(None)
    process.omp_get_max_threads()  # A runtime that has not started cannot be paused.
    return set() if process.omp_pause_resource_all(_OMP_PAUSE_HARD) else names


def _set_torch_threads(late: set[str]) -> set[str]:
    """On a GPU, vLLM limits the threads that load the weights. A process that it forks itself gets this call."""
    name = "OMP_NUM_THREADS"
    if name not in late or os.environ.get("VLLM_OMP_NUM_THREADS_SET_BY_VLLM") != "1":
        return set()
    sys.modules["torch"].set_num_threads(int(os.environ[name]))
    return {name}


def _set_inductor_threads(late: set[str]) -> set[str]:
    name = "TORCHINDUCTOR_CPP_DYNAMIC_THREADS"
    if name in late:
        sys.modules["torch._inductor.config"].cpp.dynamic_threads = os.environ.get(name) == "1"
    return {name}
