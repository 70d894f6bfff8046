"""Start-up checks that the server will import the packages that the image was built with."""

import os
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import find_spec
from pathlib import Path

from vllm_tools.image.start.findings import Start, problem
from vllm_tools.image.start.system import within
from vllm_tools.spec import changes, facts, protected
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import normalise
from vllm_tools.spec.findings import Finding

# Several of NVIDIA's wheels share each of these namespace packages.
_NAMESPACES = ("cuda", "nvidia")


def recorded_changes(start: Start, folder: Path = facts.LOCK_FOLDER) -> Iterator[Finding]:
    try:
        for notice in changes.notices(changes.read_changes(folder)):
            yield problem(f"{notice}.", "if vLLM misbehaves, try the image without this change.")
    except ToolError as error:
        yield problem(f"{error.cause}.", f"{error.fix}.")


def shadowed_packages(start: Start) -> Iterator[Finding]:
    # The launcher's own path already has what .pth files add, but neither PYTHONPATH nor the working directory.
    installed = _names(start.site)
    modules = {entry.partition(".")[0] for entry in installed}
    modules |= {name.replace("-", "_") for name in start.image.left_out}
    for name in sorted(filter(str.isidentifier, modules)):
        if name not in _NAMESPACES and not protected.is_protected(name, start.image):
            continue
        spec = find_module(name, start.import_path)
        if spec and name in _NAMESPACES:
            yield from _shadowed_namespace(start, spec)
        elif spec and spec.origin:
            own = f"{start.site}/{name}/__init__.py"
            # An ordinary package has the module of one that is left out, as oss-harmony does, and may be upgraded.
            if (
                os.path.exists(own)
                and normalise(name) in start.image.left_out
                and _on_top(start, spec.origin)
            ):
                continue
            if not os.path.exists(own):
                # An editable install, as in vllm-dev, is wherever Python finds it unaided.
                editable = any(entry.startswith(f"{name}-") for entry in installed) and find_module(name, ())
                own = (editable and editable.origin) or ""
            if not own or os.path.realpath(spec.origin) != os.path.realpath(own):
                yield _shadowed(start, name, spec.origin, own)
            else:
                yield from _stray_extensions(start, name, os.path.dirname(own))


def _on_top(start: Start, path: str) -> bool:
    folder = start.environ.get("VIRTUAL_ENV")
    return bool(folder and within(path, os.path.abspath(folder)) and not within(path, start.site))


def _shadowed_namespace(start: Start, spec: ModuleSpec) -> Iterator[Finding]:
    own = f"{start.site}/{spec.name}"
    parts = {part for part in _names(own) if protected.is_protected(f"{spec.name}-{part}", start.image)}
    parts -= {"__init__.py", "__pycache__"}
    if parts and spec.origin and not within(spec.origin, own):
        yield _shadowed(start, spec.name, spec.origin, own)
        return
    for folder in [*start.import_path, *sys.path]:
        if folder == start.site:
            return
        if both := sorted(parts & _names(f"{folder}/{spec.name}")):
            part = both[0]
            yield _shadowed(start, f"{spec.name}.{part}", f"{folder}/{spec.name}/{part}", f"{own}/{part}")
            return


def _stray_extensions(start: Start, package: str, folder: str) -> Iterator[Finding]:
    """Python prefers x.so to x.py. A search of the subpackages would be too slow here, and is left to the gate."""
    names = _names(folder)
    for name in sorted(names):
        stem = name.partition(".")[0]
        if name.removeprefix(stem) in EXTENSION_SUFFIXES and f"{stem}.py" in names:
            yield _shadowed(start, f"{package}.{stem}", f"{folder}/{name}", f"{folder}/{stem}.py")


def _shadowed(start: Start, module: str, found: str, own: str) -> Finding:
    if own:
        cause = f"Python will import {module} from {found}, not the image's protected copy, {own}."
    else:
        reason = protected.reason(module, start.image)
        cause = f"Python will import {module} from {found}, and the image is built without it: {reason}."
    pythonpath = [os.path.abspath(each) for each in start.environ.get("PYTHONPATH", "").split(":") if each]
    folder = found.rpartition(f"/{module.partition('.')[0]}")[0]
    if folder in pythonpath:
        other = f", or take {folder} out of PYTHONPATH"
    elif folder in start.import_path:
        other = ", or start the server from another working directory"
    elif _on_top(start, found):
        other = ", or start the server without that virtual environment"
    else:
        other = "" if within(found, start.site) else f", or the .pth file in {start.site} that leads to it"
    # The gate's variable, with its paths. A checkout of vLLM may come first without it: that is a way to patch.
    path = own.removeprefix(f"{start.site}/") or f"{module}/__init__.py"
    waived = any(fnmatchcase(path, glob.strip()) for glob in start.environ.get("GATE_WAIVE", "").split(","))
    if waived or (module == "vllm" and not within(found, start.site)):
        return problem(cause, f"unless that is meant, remove that copy{other}.")
    return problem(cause, f"remove that copy{other}. To keep it, add {path} to GATE_WAIVE.", fatal=True)


def find_module(name: str, first: tuple[str, ...]) -> ModuleSpec | None:
    """Where Python finds it, with these folders in front of its own."""
    before = sys.path[:]
    sys.path[:0] = first
    try:
        return find_spec(name)
    finally:
        sys.path[:] = before


def _names(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()
