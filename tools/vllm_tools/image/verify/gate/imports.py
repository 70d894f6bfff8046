"""Python would import the installed copy of every package, and nothing that was left out."""

import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from importlib.machinery import all_suffixes
from pathlib import Path
from urllib.parse import unquote, urlsplit

from vllm_tools.image.verify.gate.allowed import SHADOWABLE_MODULES
from vllm_tools.image.verify.gate.environment import Distribution, Environment
from vllm_tools.image.verify.gate.interpreter import Module, find_in
from vllm_tools.image.verify.gate.problems import Problem, judge
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.findings import Finding, counted
from vllm_tools.spec.protected import GENERIC_TRITON

CHECK = "imports"
SUFFIXES = frozenset(all_suffixes())
FIX = (
    "remove the other copy, or the PYTHONPATH entry or .pth file that leads to it, and install packages "
    "with `pip install` or `vllm-add`; if the other copy is meant, name the module in GATE_WAIVE, as in NAME/*"
)

Name = tuple[str, ...]  # The parts of a dotted name. A package's own file ends in `__init__`.
Modules = list[tuple[Name, Distribution, str]]  # With the owner, and the path as its RECORD gives it.


def check(environment: Environment) -> Finding:
    modules = _modules(environment)
    provided = {name[0] for name, _, _ in modules}
    left_out = environment.facts.left_out if environment.facts else {}
    unwanted = {name.replace("-", "_"): why for name, why in left_out.items()}
    try:
        found = environment.find_modules(sorted({*provided, *unwanted, "triton"}))
    except ToolError as error:
        return Finding(CHECK, "fault", error.cause, fix=error.fix)
    if generic_triton := _is_generic_triton_on_cpu(environment, found.get("triton")):
        unwanted.setdefault("triton", GENERIC_TRITON)

    shadowed = {
        (dist, path): winner
        for dist, path, winner in (*_from_search_path(modules, found), *_from_own_folders(modules))
        if not _belongs_to(winner, dist, path)
    }
    problems: list[Problem] = [
        (str(dist), path, f"in {dist.site} is shadowed by {winner}")
        for (dist, path), winner in shadowed.items()
    ]
    problems += [
        ("left out", f"{name}/", f"can be imported from {module.origin or module.folders[0]}: {why}")
        for name, why in unwanted.items()
        if name not in provided and (module := found.get(name))
    ]
    # Other people's images may put a checkout first on purpose. The generic Triton breaks any CPU image.
    triton = generic_triton and any(path.startswith("triton/") for _, path, _ in problems)
    return judge(
        environment,
        CHECK,
        problems,
        passed=f"Python finds the installed copy of {counted(len(provided), 'top-level module')}",
        failed="would be imported from the wrong place",
        fix=FIX,
        noun="module",
        status="fault" if environment.facts or triton else "warning",
    )


def _is_generic_triton_on_cpu(environment: Environment, triton: Module | None) -> bool:
    if not triton or (environment.device, environment.arch) != ("cpu", "x86_64"):
        return False
    return not any(Path(folder, "backends/cpu").is_dir() for folder in triton.folders)


def _modules(environment: Environment) -> Modules:
    modules = []
    for dist in environment.installed.values():
        # A package's own .pth file can put one of its folders on the path, as CUTLASS's does.
        inner = [path for path in environment.search_path if dist.site in path.parents]
        prefixes = ["", *(f"{path.relative_to(dist.site)}/" for path in inner)]
        for row in dist.record or []:
            stem, dot, suffix = row.path.partition(".")
            if dot + suffix not in SUFFIXES:
                continue
            for prefix in filter(stem.startswith, prefixes):
                name = tuple(stem.removeprefix(prefix).split("/"))
                if all(map(str.isidentifier, name)) and not _is_ignored(name[0]):
                    modules.append((name, dist, row.path))
    return modules


def _is_ignored(name: str) -> bool:
    """The standard library always comes before a backport of one of its modules."""
    return name in SHADOWABLE_MODULES or name in sys.stdlib_module_names


def _from_search_path(
    modules: Modules, found: Mapping[str, Module]
) -> Iterator[tuple[Distribution, str, str]]:
    """The file that Python picks for each outermost package or module. Namespace packages are entered."""
    packages = {name[:-1] for name, _, _ in modules if name[-1] == "__init__"}
    for name, dist, path in modules:
        if name[-1] == "__init__":
            name = name[:-1]
        if not name or any(name[:length] in packages for length in range(1, len(name))):
            continue
        module = found.get(name[0])
        winner = module and module.origin
        for part in name[1:]:
            module = module and find_in(part, module.folders)
            winner = (module and module.origin) or winner
        if winner:
            yield dist, path, winner


def _from_own_folders(modules: Modules) -> Iterator[tuple[Distribution, str, str]]:
    """Within one folder, a package comes before an extension module, and that before a source file."""
    by_folder = defaultdict(list)
    for name, dist, path in modules:
        by_folder[dist.site, path.rpartition("/")[0]].append((name[-1], dist, path))
    for (site, folder), members in by_folder.items():
        try:
            stems = Counter(entry.partition(".")[0] for entry in os.listdir(site / folder))
        except OSError:  # The file check reports it.
            continue
        for stem, dist, path in members:
            if stems[stem] > 1 and (module := find_in(stem, [site / folder])) and module.origin:
                yield dist, path, module.origin


def _belongs_to(winner: str, dist: Distribution, path: str) -> bool:
    file = Path(winner).resolve()
    if file == (dist.site / path).resolve():
        return True
    # A compiled package often ships the source beside the extension module.
    relative = os.path.relpath(file, dist.site)
    return any(row.path == relative for row in dist.record or []) or _checkout(dist) in file.parents


def _checkout(dist: Distribution) -> Path | None:
    """Where the source of an editable install is."""
    try:
        origin = json.loads((dist.info / "direct_url.json").read_bytes())
        editable = origin["dir_info"]["editable"]
        return Path(unquote(urlsplit(origin["url"]).path)).resolve() if editable else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
