"""NVIDIA's forward-compatibility libraries: a newer driver's user-space half, on top of the host's kernel module.

When its switch is on, vLLM puts them first in LD_LIBRARY_PATH. That comes too late for its own process and for
workers that it forks, because the loader has read the variable by then. So the launcher and the doctor do it earlier.
"""

import glob
import os
import re
from collections.abc import Mapping

from vllm_tools.spec.gpus import DRIVER_BRANCHES, Version, dotted, driver_for

SWITCH = "VLLM_ENABLE_CUDA_COMPATIBILITY"
PATH_VARIABLE = "VLLM_CUDA_COMPATIBILITY_PATH"
# Where vLLM looks, with torch's CUDA version. The container toolkit would use /usr/local/cuda/compat unasked.
FOLDER = "/usr/local/cuda-{}/compat"
# What cuInit returns when the libraries do not suit the host's driver, and when they do not suit its GPU.
REFUSALS = (803, 804)


def switched_on(environ: Mapping[str, str]) -> bool:
    return environ.get(SWITCH, "").strip().lower() in ("1", "true")


def folder(environ: Mapping[str, str], root: str = "") -> str | None:
    """The first of vLLM's places that has the libraries."""
    conda = environ.get("CONDA_PREFIX")
    places = [environ.get(PATH_VARIABLE), conda and f"{conda}/cuda-compat"]
    places += sorted(glob.glob(glob.escape(root) + FOLDER.format("*.*")), reverse=True)
    return next(
        (os.path.abspath(each) for each in places if each and os.path.exists(f"{each}/libcuda.so.1")), None
    )


def variables(environ: Mapping[str, str], root: str = "") -> dict[str, str]:
    """The variables to change in `environ`. There are none unless vLLM's switch is on."""
    if not (switched_on(environ) and (first := folder(environ, root))):
        return {}
    others = [path for path in environ.get("LD_LIBRARY_PATH", "").split(":") if path not in ("", first)]
    return {"LD_LIBRARY_PATH": ":".join([first, *others]), PATH_VARIABLE: first}


def _older_than(libraries: str, cuda: Version) -> bool:
    """The file's name ends in the driver's version, as in libcuda.so.595.45.04."""
    release = re.search(r"\.so\.(\d+)\.\d", os.path.realpath(f"{libraries}/libcuda.so.1"))
    return bool(release and int(release[1]) < int(DRIVER_BRANCHES.get(cuda, "R0")[1:]))


def ways_out(environ: Mapping[str, str], cuda: Version, root: str = "") -> str:
    """How to get a driver for that CUDA version."""
    upgrade = f"upgrade the host's driver to {driver_for(cuda)}. On a data-centre GPU, you can instead"
    package = f"--cuda-compat and NVIDIA's cuda-compat package for CUDA {dotted(cuda)}"
    if not (found := folder(environ, root)):
        return f"{upgrade} build with {package}, and set {SWITCH}=1."
    if switched_on(environ) or _older_than(found, cuda):
        return f"{upgrade} build with {package}, and set {SWITCH}=1. The libraries in {found} are too old."
    return f"{upgrade} set {SWITCH}=1, which uses the libraries in {found}."
