"""Every shared library of vLLM, torch, Triton and OpenCV finds what it links against."""

import os
import re
import subprocess
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

from vllm_tools.common.gpu import compat, device_files
from vllm_tools.image.verify.doctor.context import Context, gpu_problem
from vllm_tools.spec.advice import advise
from vllm_tools.spec.findings import Finding, capped, counted

CHECK = "libraries"
# vLLM imports cv2 on every start.
PACKAGES = ("vllm", "cv2", "torch", "torchaudio", "torchcodec", "torchvision", "triton")

# The container runtime mounts these from the host.
DRIVER = ("libcuda.so.1", "libnvidia-ml.so.1", "libnvcuvid.so.1")

# Plugins that are loaded on demand, and whose owners carry on without them.
OPTIONAL = {
    "*/cv2/qt/*": "OpenCV's windows, in the builds that are not headless",
    "*/torchcodec/libtorchcodec_*[0-9].so": "one set per FFmpeg release; none loads without FFmpeg",
    "*/torchcodec/libtorchcodec_heic.so": "HEIC images, for which torchcodec asks for libheif when it meets one",
    "*/nvshmem_bootstrap_*": "NVSHMEM's launchers for MPI, PMI and OpenSHMEM clusters",
    "*/nvshmem_transport_*": "NVSHMEM's InfiniBand, libfabric and UCX transports",
    "*/libcufile_rdma.so*": "GPUDirect Storage over InfiniBand",
}

FIX = "install the system package that holds each missing library, or reinstall the wheel that did"


def probe(context: Context) -> Iterator[Finding]:
    own = [library for name in PACKAGES for library in libraries_of(name)]
    nvidia = libraries_of("nvidia")
    # A CPU build of vLLM may sit on a CUDA build of torch, and needs only what that links against.
    subjects = own + nvidia if context.device == "cuda" else own
    required = [path for path in subjects if not any(fnmatch(str(path), glob) for glob in OPTIONAL)]
    if problems := unresolved(required, {path.parent for path in own + nvidia}):
        yield Finding(CHECK, "fault", "shared libraries cannot be loaded", capped(problems, 10), FIX)
    else:
        optional = counted(len(subjects) - len(required), "optional plugin")
        yield Finding(CHECK, "ok", f"{len(required)} shared libraries resolve ({optional} left aside)")
    if context.gpu and context.device == "cuda":
        yield driver_finding()


def driver_finding() -> Finding:
    if problem := gpu_problem():
        fix = advise("gpu")
        if closed := device_files.closed():
            problem, fix = device_files.explain(closed, os.environ)
        elif compat.variables(os.environ):
            fix = f"unset {compat.SWITCH} unless this is a data-centre GPU with an older driver, or {fix}"
        return Finding("gpu", "fault", problem, fix=fix)
    return Finding("gpu", "ok", "the NVIDIA driver answers")


def libraries_of(package: str) -> list[Path]:
    spec = find_spec(package)
    # An editable install keeps its built files in site-packages, apart from its sources.
    folders = {Path(sysconfig.get_path("platlib"), package)}
    folders.update(map(Path, (spec and spec.submodule_search_locations) or []))
    return sorted(
        {
            Path(parent, name)
            for folder in folders
            for parent, _, names in os.walk(folder)
            for name in names
            if re.search(r"\.so(\.\d+)*$", name)
        }
    )


def unresolved(libraries: Sequence[Path], preloaded: set[Path]) -> list[str]:
    """One line per problem. Python packages load their own libraries first, so `preloaded` is searched."""
    # vLLM links against torch's own OpenMP library, which some of torch's Arm wheels keep outside the package.
    preloaded = preloaded | {Path(sysconfig.get_path("platlib"), "torch.libs")}
    search_path = [*filter(None, [os.environ.get("LD_LIBRARY_PATH")]), *map(str, sorted(preloaded))]
    environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(search_path), "LC_ALL": "C"}
    needed_by = defaultdict(list)
    for library in libraries:
        output = subprocess.run(
            ["ldd", library],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
        problems = set(_problems(output.stdout))
        if output.returncode and not problems:
            problems = {f"{library} is damaged or for another architecture"}
        for problem in problems:
            needed_by[problem].append(library.name)
    return [
        f"{problem} (affects {', '.join(capped(names, 2))})" for problem, names in sorted(needed_by.items())
    ]


def _problems(output: str) -> Iterator[str]:
    for name in re.findall(r"(\S+) => not found", output):
        if name not in DRIVER:
            yield f"{name} is missing"
    for provider, version in re.findall(r"(\S+): version `(\S+)' not found", output):
        yield f"{provider} is too old: it lacks {version}"
    for name in re.findall(r"object '(.+?)' from LD_PRELOAD cannot be preloaded", output):
        yield f"{name}, named in LD_PRELOAD, cannot be loaded"
    yield from re.findall(r"error while loading shared libraries: (.+)", output)
