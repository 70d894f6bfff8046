"""What a newly started Python would import, with PYTHONPATH, .pth files and import hooks in force.

The gate runs isolated from PYTHONPATH, so it asks a child process. The child finds modules and imports none.
"""

import ast
import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from vllm_tools.spec.errors import ToolError

# It needs only the built-in `sys`, because PYTHONPATH may replace any other module.
QUERY = """
import sys
sys.path[:] = filter(None, sys.path)
found = {}
for name in sys.argv[1:]:
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    if spec := next(filter(None, specs), None):
        found[name] = (spec.origin and str(spec.origin), list(map(str, spec.submodule_search_locations or ())))
print("\\n" + ascii((list(map(str, sys.path)), found)), file=sys.stdout, flush=True)
import posix
posix._exit(0)
"""


class Module(NamedTuple):
    origin: str | None  # None for a namespace package.
    folders: list[str]  # Where its submodules are looked for.


def find_in(name: str, folders: Iterable[str | Path]) -> Module | None:
    """Python's own choice among the files of these folders."""
    spec = PathFinder.find_spec(name, list(map(str, folders)))
    return Module(spec.origin, list(spec.submodule_search_locations or ())) if spec else None


def ask(names: Sequence[str] = ()) -> tuple[list[Path], dict[str, Module]]:
    """The module search path, and those of the top-level modules that can be imported."""
    command = [sys.executable, "-BS" if sys.flags.no_site else "-B", "-c", QUERY, *names]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    try:
        path, found = ast.literal_eval(done.stdout.splitlines()[-1])
        return list(map(Path, path)), {name: Module(*module) for name, module in found.items()}
    except (IndexError, SyntaxError, TypeError, ValueError):
        reason = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        raise ToolError(
            f"{sys.executable} does not start with this environment's settings: {reason}",
            "correct PYTHONPATH and PYTHONHOME, or remove the .pth file or sitecustomize module that fails",
        ) from None
