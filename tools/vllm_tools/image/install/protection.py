"""The rules that pip, uv and vllm-add follow for protected packages, and what they say about them.

pip imports this even when the user has removed `packaging`, so it uses only the standard library.
"""

import os
import shlex
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from vllm_tools.spec import libraries, protected
from vllm_tools.spec.advice import ON_TOP, advise
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import Facts, normalise

STRIP_PINS = Path(__file__).parents[3] / "strip_pins.py"


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr, flush=True)


def require_writable(site: Path, command: str) -> None:
    if os.access(site, os.W_OK):
        return
    if os.geteuid() == 0:
        raise ToolError(
            f"{command} cannot change {site}, because the file system is read-only",
            f"{advise('install-read-only')}; or {ON_TOP}",
        )
    raise not_root(command)


def not_root(command: str) -> ToolError:
    return ToolError(
        f"{command} must run as root to change vLLM's environment, and this is user {os.geteuid()}",
        f"{advise('install')}; or {ON_TOP}",
    )


class Protection:
    def __init__(self, facts: Facts, installed: dict[str, str]) -> None:
        self.facts, self.installed = facts, installed
        words = map(normalise, os.environ.get(protected.SWITCH, "").replace(",", " ").split())
        self.lifted = ["*" if word in ("all", "1") else word for word in words]
        self.lifting = "for this command"  # What a refusal advises, besides the switch.
        self.in_the_way: list[tuple[str, str, str]] = []  # A name, its range, and its file if it has one.

    def lifts(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self.lifted)

    def guards(self, name: str) -> bool:
        """Whether the package is protected, and the switch does not name it."""
        return protected.is_protected(name, self.facts) and not self.lifts(name)

    @property
    def held(self) -> dict[str, str]:
        """The installed packages that must stay as they are."""
        return {name: version for name, version in self.installed.items() if self.guards(name)}

    def skips(self, name: str) -> bool:
        """Whether a package that a dependency or a file asks for is skipped, so that the rest can install."""
        return self.guards(name) and protected.is_skipped(name, self.facts, name in self.installed)

    @property
    def raised(self) -> list[str]:
        """The libraries that may be newer than torch pins, and that a resolver would move back."""
        return list(filter(libraries.is_overridden, self.held)) if self.facts.device == "cuda" else []

    def keeps_newer(self, name: str, specifier: object) -> bool:
        """Whether a dependency or a file asks for an older version of such a library, and so is skipped."""
        version = self.installed.get(name, "")
        return libraries.is_raised(name, version, str(specifier), self.facts.device) and self.guards(name)

    def refuse_pins(self) -> None:
        """Name at once all of the user's own requirements that are in the way."""
        if not (pins := self.in_the_way):
            return
        lines = [f"  {file or 'your request'} needs {name}{specifier}" for name, specifier, file in pins]
        fixes = []
        for file in sorted({file for _, _, file in pins if file}):
            drops = sorted({f"--drop={name}" for name, _, where in pins if where == file})
            command = shlex.join(["python3", str(STRIP_PINS), file, "--include-variants", *drops])
            fixes.append(f"to keep the image's versions, install what `{command}` prints")
        raise self.refusal([name for name, _, _ in pins], "\n".join(lines), instead="; ".join(fixes))

    def impersonated(self, name: str, files: Iterable[str]) -> list[str]:
        """The protected packages whose module an ordinary package holds, as forks of vLLM and Triton do."""
        if protected.is_protected(name, self.facts):
            return []
        modules = {file.removesuffix("/__init__.py") for file in files if file.endswith("/__init__.py")}
        return sorted(filter(self.guards, modules & {"vllm", "torch", "triton"}))

    def note_skipped(self, name: str, asker: str) -> None:
        if version := self.installed.get(name):
            note(f"{asker} asks for {name}, and the image's {name} {version} is kept")
        else:
            note(f"{asker} asks for {name}, which is not installed: {protected.reason(name, self.facts)}")

    def note_kept(self, name: str) -> None:
        note(f"{name} {self.installed[name]} is protected, and stays as it is")

    def refusal(
        self, names: Iterable[str], detail: str = "", verb: str = "replace", instead: str = ""
    ) -> ToolError:
        names = sorted(set(names))
        lines = ["nothing was changed, because the request affects a protected package"]
        for name in names:
            change = f"{verb} {name} {self.installed[name]}" if name in self.installed else f"add {name}"
            reason = protected.reason(name, self.facts) or "vLLM's own range excludes that version"
            lines.append(f"  it would {change}: {reason}")
        fixes = [instead or "leave it out of the request, or choose versions that fit the image"]
        if self.facts.device == "cpu" and "triton" in names and "triton" not in self.installed:
            fixes.append("build the image with triton-cpu: `vllm-images build --wheelhouse DIR`")
        fixes.append(f"set {protected.SWITCH}={','.join(names)} {self.lifting}, which may break vLLM")
        return ToolError("\n".join([*lines, detail]).rstrip(), "; or ".join(fixes))
