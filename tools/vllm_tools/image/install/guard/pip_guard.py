"""Applies the protection inside the real pip.

pip's constraints cannot skip a dependency, and do not hold against --force-reinstall, so this wraps a few of
pip's own methods. A pip that lacks one of them refuses to run, and the result of every resolution is checked.
"""

import functools
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_tools.image.install.guard import ROOT_CACHE, Target, make_files_readable
from vllm_tools.image.install.protection import require_writable
from vllm_tools.image.start.caches import CACHE, IMAGE_HOME
from vllm_tools.spec import protected
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import normalise

Original = Callable[..., Any]


def guard(module: ModuleType, command: str, root: str) -> None:
    """Wrap the command's class in a module that pip has just loaded."""
    cls = getattr(module, f"{command.title()}Command")
    original = cls.run

    def run(self: Any, options: Any, arguments: list[str]) -> int:
        if not (target := _changed(Target(Path(root)), options, command)):
            return int(original(self, options, arguments))
        try:
            with ExitStack() as stack:
                _prepare(target, options, command)
                guarded = _Guarded(target, stack)
                if "*" not in guarded.protection.lifted:
                    getattr(guarded, command)(module, self, options)
                status = int(original(self, options, arguments))
            guarded.report()
            return status
        except ToolError as error:
            print(error.report(), file=sys.stderr)
            return error.exit_code

    cls.run = run


def _changed(image: Target, options: Any, command: str) -> Target | None:
    """pip's own build environments, and a user's --target, lie elsewhere."""
    if getattr(options, "root_path", None) not in (None, "/"):
        return None
    folder = getattr(options, "target_dir", None) or getattr(options, "prefix_path", None)
    if folder or command == "uninstall":  # From on top, no package of the image can be removed.
        return image if image.contains(folder or sys.prefix) else None
    return image.at(sys.prefix)


def _prepare(target: Target, options: Any, command: str) -> None:
    if not getattr(options, "dry_run", False):
        require_writable(target.site, f"pip {command}")
    make_files_readable()
    # The server does not read a user's own site-packages, so --user means this environment too.
    options.use_user_site = False
    default = getattr(import_module("pip._internal.locations"), "USER_CACHE_DIR", None)
    if os.geteuid() == 0 and options.cache_dir == default and str(default).startswith((CACHE, IMAGE_HOME)):
        options.cache_dir = f"{ROOT_CACHE}/pip"


def _name(requirement: Any) -> str:
    return normalise(requirement.name or "")


class _Guarded:
    def __init__(self, target: Target, stack: ExitStack) -> None:
        self.target, self.stack = target, stack
        self.protection = target.protection()
        self.skipped: set[tuple[str, str]] = set()  # Who asks, and for what.
        self.refreshes = False

    def wrap(self, owner: Any, name: str, wrapper: Original) -> None:
        """Until the command ends, call `wrapper` with the original in front of the arguments."""
        with _known_pip():
            original = getattr(owner, name)

        @functools.wraps(original)
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            return wrapper(original, *arguments, **keywords)

        setattr(owner, name, wrapped)
        self.stack.callback(setattr, owner, name, original)

    def uninstall(self, module: ModuleType, command: Any, options: Any) -> None:
        """pip reads every name before it removes the first package."""

        def checked(original: Original, *arguments: Any, **keywords: Any) -> Any:
            requirement = original(*arguments, **keywords)
            if _name(requirement) in self.protection.held:
                raise self.protection.refusal([_name(requirement)], verb="remove", instead="keep it")
            return requirement

        self.wrap(module, "install_req_from_line", checked)
        self.wrap(module, "install_req_from_parsed_requirement", checked)

    def install(self, module: ModuleType, command: Any, options: Any) -> None:
        self.refreshes = options.upgrade or options.force_reinstall or options.ignore_installed
        with _known_pip():
            metadata = import_module("pip._internal.metadata")
            self.environment = metadata.get_default_environment()
            self.from_line = import_module("pip._internal.req.constructors").install_req_from_line
            self.wheel = import_module("pip._internal.models.wheel").Wheel
            self.wrap(metadata.select_backend().Distribution, "iter_dependencies", self.dependencies)
        self.wrap(command, "make_resolver", self.make_resolver)
        self.wrap(module, "install_given_reqs", self.install_wheels)

    def install_wheels(self, original: Original, requirements: list[Any], *more: Any, **keywords: Any) -> Any:
        for requirement in requirements:
            if zipfile.is_zipfile(path := requirement.local_file_path or os.devnull):
                with zipfile.ZipFile(path) as wheel:
                    if names := self.protection.impersonated(_name(requirement), wheel.namelist()):
                        raise self.protection.refusal(names, f"  {requirement.name} holds a copy of it")
        return original(requirements, *more, **keywords)

    def dependencies(self, original: Original, dist: Any, *arguments: Any, **keywords: Any) -> Iterator[Any]:
        for requirement in original(dist, *arguments, **keywords):
            name = _name(requirement)
            if self.protection.skips(name) or self.protection.keeps_newer(name, requirement.specifier):
                self.skipped.add((dist.canonical_name, name))
            else:
                yield requirement

    def make_resolver(self, original: Original, *arguments: Any, **keywords: Any) -> Any:
        resolver = original(*arguments, **keywords)
        self.wrap(resolver, "resolve", self.resolve)
        if factory := getattr(resolver, "factory", None):  # pip's legacy resolver has none.
            self.wrap(factory, "find_candidates", functools.partial(self.candidates, factory))
            self.wrap(factory, "get_installation_error", self.conflict)
        return resolver

    def resolve(self, original: Original, roots: list[Any], *arguments: Any, **keywords: Any) -> Any:
        roots = list(filter(self.is_for_pip, roots))
        self.protection.refuse_pins()
        result = original(roots, *arguments, **keywords)
        changed = [_name(each) for each in result.requirements.values() if not each.satisfied_by]
        if guarded := list(filter(self.protection.guards, changed)):
            raise self.protection.refusal(guarded)
        return result

    def is_for_pip(self, root: Any) -> bool:
        """Decide on one of the user's own requirements, before pip downloads anything for it."""
        name = _name(root)
        if not self.protection.guards(name) or root.constraint or not root.match_markers():
            return True
        installed = self.protection.installed.get(name, "")
        file = re.sub(r"^-r | \(line \d+\)$", "", str(root.comes_from or ""))  # Empty on the command line.
        skipped = self.protection.skips(name)
        if file and (skipped or self.protection.keeps_newer(name, root.specifier)):
            self.protection.note_skipped(name, file)
            return False
        if root.link:
            # A lock names each package by its file. The installed build stands for a wheel of its version.
            version = str(self.wheel(root.link.filename).version) if root.link.is_wheel else None
            fits = file and version in (installed, installed.partition("+")[0])
        elif skipped:
            fits = str(root.specifier) == f"=={installed}"
        else:
            fits = installed and root.specifier.contains(installed, prereleases=True)
        if not fits:
            self.protection.in_the_way.append((name, str(root.specifier), file))
        elif root.link or self.refreshes:
            self.protection.note_kept(name)
        return not (root.link or skipped)

    def candidates(self, factory: Any, original: Original, **keywords: Any) -> Iterable[Any]:
        """The only candidate for a protected package is the installed one."""
        name, _, extras = keywords["identifier"].removesuffix("]").partition("[")
        if not self.protection.guards(name):
            return original(**keywords)  # type: ignore[no-any-return]
        requirements = list(keywords["requirements"][keywords["identifier"]])
        if name not in self.protection.installed:
            raise self.protection.refusal([name], _askers(requirements))
        with _known_pip():
            candidate = factory._make_candidate_from_dist(
                dist=self.environment.get_distribution(name),
                extras=frozenset(filter(None, extras.split(","))),
                template=self.from_line(name),
            )
        rejected = any(each is candidate for each in keywords["incompatibilities"].get(candidate.name, ()))
        fits = all(requirement.is_satisfied_by(candidate) for requirement in requirements)
        allowed = keywords["constraint"].specifier.contains(candidate.version, prereleases=True)
        return [candidate] if fits and allowed and not rejected else []

    def conflict(self, original: Original, error: Any, *arguments: Any) -> Any:
        """pip would report that the index lacks a version of the protected package."""
        causes = [cause for cause in error.causes if cause.requirement.project_name in self.protection.held]
        if not causes:
            return original(error, *arguments)
        lines = {
            f"  {f'{parent.name} {parent.version}' if parent else 'your request'} needs "
            f"{requirement.format_for_error()}"
            for requirement, parent in causes
        }
        names = {cause.requirement.project_name for cause in causes}
        constraints = arguments[0]
        lines |= {
            f"  your constraints need {name}{constraints[name].specifier}" for name in names & {*constraints}
        }
        return self.protection.refusal(names, "\n".join(sorted(lines)))

    def report(self) -> None:
        before, after = self.protection.installed, self.target.versions
        for asker, name in sorted(self.skipped):
            if after.get(asker) != before.get(asker):
                self.protection.note_skipped(name, asker)
        self.target.note_unrecorded(before)


def _askers(requirements: list[Any]) -> str:
    lines = []
    for requirement in requirements:
        with suppress(AttributeError):
            lines.append(f"  {requirement.get_candidate_lookup()[1].from_path()}")
    return "\n".join(lines)


@contextmanager
def _known_pip() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise ToolError(
            f"pip {import_module('pip').__version__} cannot be kept away from the protected packages: {error}",
            "go back to the image's pip with `uv pip install /usr/share/python-wheels/pip-*.whl`; "
            f"or set {protected.SWITCH}=all for this command, which may break vLLM",
        ) from error
