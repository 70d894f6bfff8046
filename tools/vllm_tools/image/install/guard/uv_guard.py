"""Runs the real uv. For a guarded environment it adds constraints and exclusions, and checks a dry run first."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import Distribution
from pathlib import Path
from typing import NoReturn

from packaging.specifiers import SpecifierSet
from packaging.tags import parse_tag, sys_tags

from strip_pins import STDIN
from vllm_tools.common.bytecode import compile_files
from vllm_tools.image.install import request
from vllm_tools.image.install.guard import ROOT_CACHE, Target, make_files_readable
from vllm_tools.image.install.guard.ranges import Ranges, excludes, fits, needs, vllms_ranges
from vllm_tools.image.install.guard.uv_command import (
    Command,
    image_uv,
    is_set,
    next_uv,
    unreadable,
    with_options,
    without_quiet,
)
from vllm_tools.image.install.protection import require_writable
from vllm_tools.image.start import caches
from vllm_tools.image.start.caches import IMAGE_HOME
from vllm_tools.image.start.system import writable
from vllm_tools.spec import protected
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import normalise
from vllm_tools.spec.files import parse_toml
from vllm_tools.spec.secrets import hide

CHANGING = ("pip install", "pip sync", "pip uninstall")
READING = ("pip check", "pip freeze", "pip list", "pip show", "pip tree")
# How uv writes a requirement in an explanation: name[extras]{marker}>=1,<2
_CLAUSE = r"[=!<>~]=?=?\d[\w.+!*]*(?<!\.)"
_MENTION = re.compile(rf"([\w.-]+)(?:\[[^]]*\])?(?:\{{[^}}]*\}})?({_CLAUSE}(?:, ?{_CLAUSE})*)")


def main(arguments: list[str], root: Path) -> int:
    target = Target(root)
    if os.environ.get("HOME") == IMAGE_HOME and "XDG_CACHE_HOME" not in os.environ:
        if not writable(IMAGE_HOME):
            caches.configure()  # This program skips sitecustomize, which does so for any other.
        elif os.geteuid() == 0:
            os.environ.setdefault("UV_CACHE_DIR", f"{ROOT_CACHE}/uv")
    command = Command(next_uv(target), arguments)
    if command.name in (*CHANGING, *READING):
        command.redirect_system(target)
    target.refuse_clearing("uv venv", *command.replaced())
    if (synced := command.synced(target)) and "*" not in synced.protection().lifted:
        raise _sync_refusal(synced, command)
    if command.name not in CHANGING:
        _become(command.uv, command.arguments)
    held = target.protection().held
    status = (
        _guard(chosen, command)
        if (chosen := command.changed(target))
        else subprocess.call([command.uv, *command.arguments], close_fds=False)
    )
    # A later uv may have a way to choose an environment, or to change one, that nothing above can see.
    if changed := sorted(name for name, _ in held.items() ^ target.protection().held.items()):
        raise ToolError(
            f"uv has changed {changed[0]}, which is protected",
            "discard this container, as a failed build does, and name the environment with --python",
        )
    return status


def _sync_refusal(target: Target, command: Command) -> ToolError:
    """The advised export leaves out each locked version that would be refused."""
    held, ranges, others = target.protection().held, vllms_ranges(target), set()
    for project in command.projects:
        with suppress(OSError, ValueError, LookupError, TypeError):  # `uv export` reports what is wrong.
            for each in parse_toml((project / "uv.lock").read_text(encoding="utf-8-sig"))["package"]:
                name, version = each["name"], each.get("version", "")
                if not fits(held.get(name, ""), f"=={version}") or excludes(ranges, name, version):
                    others.add(name)
    export = ["uv", "export", *(f"--no-emit-package={name}" for name in sorted(others))]
    install = ["uv", "pip", "install", f"--python={target.on_top or target.venv}", "-r", "-"]
    return ToolError(
        f"`uv {command.name}` would make {target.on_top or target.venv} match the project, "
        "protected packages included",
        f"to keep the image's versions, run `{shlex.join(export)} | {shlex.join(install)}`, and `uv run` with "
        f"--no-sync; or set {protected.SWITCH}=all for this command, which may break vLLM",
    )


def _guard(target: Target, command: Command) -> int:
    if not command.options.dry_run:
        require_writable(target.site, f"uv {command.name}")
    make_files_readable()
    with tempfile.TemporaryDirectory(prefix="uv-guard-") as scratch:
        try:
            return Guarded(target, command, Path(scratch)).run()
        except subprocess.CalledProcessError as failed:
            sys.stderr.write(failed.stderr)
            return failed.returncode


def _become(uv: str, arguments: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(uv, [uv, *arguments])


def blamed(said: str, versions: Mapping[str, str]) -> list[str]:
    """The packages of which uv's explanation wants another version."""
    # uv finds "no version" of the installed one when it must take the package from a file or an index.
    names = set(re.findall(r"no\s+version\s+of\s+([\w.-]+)==", said))
    for name, specifier in _MENTION.findall(said):
        if not fits(versions.get(name, ""), specifier):
            names.add(name)
    return sorted(names & versions.keys())


def quoted(said: str) -> str:
    """uv's message, as lines to put under our own."""
    return hide(
        re.sub(r"(?m)^(error: )?", "  ", re.sub(r"(?m)^(Using Python|warning:) .*\n", "", said).strip())
    )


def mistagged(target: Target) -> list[str]:
    """The packages whose WHEEL file names another platform by mistake. uv would install each of them again."""
    supported = set(sys_tags())
    names = []
    for name, info in target.infos.items():
        wheel = (info / "WHEEL").read_text(errors="replace") if (info / "WHEEL").exists() else ""
        tags = re.findall(r"^Tag: *([^\s-]+-[^\s-]+-[^\s-]+)$", wheel, re.MULTILINE)
        if tags and supported.isdisjoint(tag for text in tags for tag in parse_tag(text)):
            names.append(name)
    return names


class Guarded:
    """One `uv pip` command on a guarded environment. A dry run that uv fails raises CalledProcessError."""

    def __init__(self, target: Target, command: Command, scratch: Path, skipping: bool = True) -> None:
        """Without `skipping`, a new package must do with the protected ones that the image has."""
        self.target, self.command, self.scratch, self.skipping = target, command, scratch, skipping
        self.protection = target.protection()
        self.skipped = set(filter(self.protection.skips, ["triton", *self.protection.facts.left_out]))
        self.skipped.update(self.protection.raised)
        self.excluded = set(self.skipped if skipping else ())
        self.settings: list[str] = []
        self.view: list[str] = []  # The options that show a dry run other installed packages.
        self.warnings: list[str] = []
        self.ordinary: list[tuple[str, str, str]] = []  # The files' other entries, as in `in_the_way`.
        names = [*command.options.files, *(command.operands if command.name == "pip sync" else [])]
        self.files = {name: self.path(name) for name in names}
        self.inputs = [*self.files.values(), *map(self.path, command.options.constraints)]

    def path(self, name: str) -> Path:
        return STDIN if name == "-" else self.command.directory / name

    def run(self) -> int:
        request.spool(self.inputs)
        if "*" not in self.protection.lifted:
            self.share_a_cache()
            if self.command.name == "pip install":
                self.prepare_install(vllms_ranges(self.target))
            if self.target.on_top:
                self.plan_on_top()
            else:
                self.keep_vllms_ranges(self.plan())
        before = set(_identities(self.target.site))
        status = self.uv(with_options(self.command.arguments, *self.settings), capture=False).returncode
        self.finish([info for info, stamp in _identities(self.target.site) if (info, stamp) not in before])
        self.target.note_unrecorded(self.protection.installed)
        return status

    def write(self, name: str, lines: Iterable[str]) -> Path:
        (path := self.scratch / name).write_text("\n".join(lines), encoding="utf-8", errors="replace")
        return path

    def uv(self, arguments: list[str], capture: bool = True) -> subprocess.CompletedProcess[str]:
        self.write("excludes.txt", sorted(self.excluded))
        # Opening the copy of stdin again reads it from its start. Another file may be named as /dev/fd/N.
        with open(STDIN if STDIN in self.inputs else os.devnull, "rb") as stdin:
            command = [image_uv(self.target), *arguments]
            return subprocess.run(
                command, stdin=stdin, capture_output=capture, close_fds=False, errors="replace"
            )

    def share_a_cache(self, always: bool = False) -> None:
        """With no cache, the dry run and the real one would each download and build."""
        flags = ("-n", "--no-cache", "--no-cache-dir")
        wanted = always or is_set("UV_NO_CACHE") or any(flag in self.command.arguments for flag in flags)
        if wanted and not self.command.options.cache_dir_value:
            self.command.drop(lambda argument: argument in flags)
            os.environ.update(UV_NO_CACHE="0", UV_CACHE_DIR=str(self.scratch / "cache"))

    def prepare_install(self, ranges: Ranges) -> None:
        options, protection = self.command.options, self.protection
        for wanted in (each for text in self.command.operands for each in request.parse_argument(text)):
            if not protection.guards(name := wanted.name):
                continue
            # A skipped package counts only by its exact version, since the user may mean the published one.
            vague = protection.skips(name) and str(wanted.specifier) != f"=={protection.installed.get(name)}"
            if vague or wanted.is_located or not self.is_installed(wanted):
                protection.in_the_way.append((name, str(wanted.specifier), ""))
            elif options.upgrade or options.reinstall:
                protection.note_kept(name)
        takes_constraints = all(self.read(name) for name in list(self.files))
        if protection.in_the_way:  # The pins outside vLLM's ranges would be refused next.
            protection.in_the_way += [
                pin for pin in self.ordinary if excludes(ranges, pin[0], pin[1].removeprefix("=="))
            ]
        protection.refuse_pins()
        if not takes_constraints:
            return

        self.excluded.update(filter(protection.guards, mistagged(self.target)))
        held = {name: version for name, version in protection.held.items() if not protection.skips(name)}
        self.write("constraints.txt", (f"{name}=={version}" for name, version in held.items()))
        for option, variable, given in (
            ("constraints", "UV_CONSTRAINT", options.constraints),
            ("excludes", "UV_EXCLUDE", options.excludes),
        ):
            # An option replaces its variable, so the user's variable becomes an option too.
            files = [*([] if given else os.environ.get(variable, "").split())]
            files.append((self.scratch / f"{option}.txt").as_uri())  # uv splits a plain path at its spaces.
            self.settings += [f"--{option}={file}" for file in files]
        if options.reinstall:
            self.command.drop(lambda argument: argument in ("--reinstall", "--force-reinstall"))
            ordinary = [name for name in protection.installed if not protection.guards(name)]
            self.settings += [f"--reinstall-package={name}" for name in ordinary]

    def is_installed(self, wanted: request.Wanted) -> bool:
        version = self.protection.installed.get(wanted.name)
        return version is not None and wanted.specifier.contains(version, prereleases=True)

    def read(self, name: str) -> bool:
        """Decide on a file's protected entries. False for a pylock.toml that uv can install as it stands."""
        file, protection = self.files[name], self.protection
        locked, entries = None, []
        with suppress(ToolError):  # uv reads more kinds of file, and the dry run is checked in any case.
            locked = request.read_pylock(file)
        if locked is not None:
            if not any(protection.guards(package.name) for package in locked):
                return False
            file = self.write("pylock.txt", (package.line for package in locked))
            self.command.arguments = [
                argument.removesuffix(name) + str(file)
                if re.fullmatch(rf"(-\w*r=?|--requirements?=)?{re.escape(name)}", argument)
                else argument
                for argument in self.command.arguments
            ]
            self.command.drop(lambda argument: argument == "--no-deps")
            self.settings.append("--no-deps")
        with suppress(ToolError):
            entries = request.read(file)
        for wanted in entries:
            if wanted.constraint:
                continue
            pin = (wanted.name, str(wanted.specifier), str(self.files[name]))
            if not protection.guards(wanted.name):
                self.ordinary.append(pin)
            elif protection.skips(wanted.name) or protection.keeps_newer(wanted.name, wanted.specifier):
                protection.note_skipped(wanted.name, "your input" if name == "-" else name)
                self.excluded.add(wanted.name)
            elif not self.is_installed(wanted):
                protection.in_the_way.append(pin)
            elif wanted.hashes or (wanted.is_located and wanted.specifier):
                # The entry names files of the installed version, which may be another build of it.
                protection.note_kept(wanted.name)
                self.excluded.add(wanted.name)
        return True

    def plan(self, *options: str) -> dict[str, str]:
        """The version that each changed package would have, or none. Refuses to change a protected one."""
        protection = self.protection
        while True:
            result = self.dry_run(*options)
            if result.returncode and (names := blamed(result.stderr, protection.held)):
                raise protection.refusal(names, quoted(result.stderr))
            result.check_returncode()
            self.warnings = re.findall(r"(?m)^warning: (?!.*contain any dependencies).*\n", result.stderr)
            changes = self.changes(result.stdout, result.stderr)
            guarded = set(filter(protection.guards, changes))
            # Exclusions take no patterns, so NVIDIA's wheels are excluded as they turn up.
            more = set(filter(protection.skips, guarded)) - self.excluded
            if not (more and self.settings and self.skipping):
                break
            self.excluded |= more
        if not guarded:
            return changes
        removes = not any(changes[name] for name in guarded)
        instead = "keep it" if removes else ""
        if more and not self.skipping:
            instead = "pass --upgrade or use pip, which install the rest without it"
        if self.command.name == "pip sync" or "--exact" in self.command.arguments:
            instead = "use `uv pip install -r FILE` without --exact, which leaves them as they are"
        raise protection.refusal(guarded, verb="remove" if removes else "replace", instead=instead)

    def plan_on_top(self) -> None:
        """uv ignores system packages. So plan in a folder that lists the image's too, and exclude those that stay."""
        target, infos = self.target, self.target.infos
        site = self.scratch.joinpath("view", *target.site.parts[-3:])
        for info in infos.values():  # uv follows a link to a file, and not one to a folder.
            (site / info.name).mkdir(parents=True)
            for file in info.iterdir():
                (site / info.name / file.name).symlink_to(file)
        self.view = [f"--prefix={self.scratch}/view"]
        changes = self.keep_vllms_ranges(self.plan())
        self.view = []
        if not self.settings:
            return
        self.excluded |= {name for name in infos.keys() - changes if infos[name].parent != target.site}
        pins = {name: f"{name}=={version}" for name, version in changes.items() if version != "unknown"}
        self.write("constraints.txt", [(self.scratch / "constraints.txt").read_text(), *pins.values()])
        # An excluded package asks for nothing, not even for the extras that the user has named.
        if lost := pins.keys() - self.plan():
            self.settings.append(f"--requirements={self.write('lost.txt', (pins[name] for name in lost))}")

    def keep_vllms_ranges(self, changes: dict[str, str]) -> dict[str, str]:
        """Gives the changes that keep them. uv reads vLLM's requirements only when the request leads to vLLM."""
        ranges = vllms_ranges(self.target)

        def left(new: dict[str, str]) -> dict[str, SpecifierSet]:
            return {name: allowed for name, allowed in ranges if not fits(new.get(name, ""), allowed)}

        if not (outside := left(changes)):
            return changes
        if self.settings:  # Versions within the ranges may satisfy the request too.
            limits = self.write("ranges.txt", (f"{name}{allowed}" for name, allowed in ranges))
            self.settings.append(f"--constraints={limits.as_uri()}")
            with suppress(ToolError, subprocess.CalledProcessError):
                if not left(within := self.plan()):
                    return within
        lines = [
            f"  vLLM needs {name}{outside[name]}, and uv would install {changes[name]}" for name in outside
        ]
        override = (
            "" if self.target.on_top else "or pass the request to `vllm-add --override`, which records it; "
        )
        raise ToolError(
            "\n".join(["nothing was changed, because the request leaves vLLM's own ranges", *lines]),
            f"choose versions within them; {override}"
            f"or set {protected.SWITCH}={','.join(outside)} for this command, which may break vLLM",
        )

    def changes(self, printed: str, said: str) -> dict[str, str]:
        """Silence does not show that a dry run would do nothing. The version of a folder is `unknown`."""
        if self.command.name != "pip uninstall":
            with suppress(ValueError, LookupError):
                listed = json.loads(printed)["changes"]
                new = [each for each in listed if each["action"] != "uninstalled"]
                versions = {each["name"]: each.get("version", "unknown") for each in new}
                return {each["name"]: versions.get(each["name"], "") for each in listed}
        elif (names := re.findall(r"(?m)^ - ([\w.-]+)", said)) or "Would make no changes" in said:
            return dict.fromkeys(map(normalise, names), "")
        raise unreadable("uv's dry run")

    def dry_run(self, *options: str) -> subprocess.CompletedProcess[str]:
        """The user's command, with the options that choose its output replaced."""
        arguments, is_value = [], False
        for argument in without_quiet(self.command.arguments):
            replaced = argument.partition("=")[0] in ("--dry-run", "--check", "--color", "--output-format")
            if not (is_value or replaced):
                arguments.append(argument)
            is_value = argument in ("--color", "--output-format")
        output = [] if self.command.name == "pip uninstall" else ["--output-format=json"]
        return self.uv(
            with_options(
                arguments, *self.settings, *self.view, *options, "--dry-run", "--color=never", *output
            )
        )

    def finish(self, new: list[Path]) -> None:
        """uv writes no bytecode, and the user who serves could not write it later."""
        protection, dists = self.protection, [Distribution.at(info) for info in new]
        compile_files(self.target.site / file for dist in dists for file in dist.files or [])
        for dist in dists:
            if names := protection.impersonated(normalise(dist.name), map(str, dist.files or [])):
                # A dry run does not show a wheel's files, so this can only fail the step afterwards.
                raise ToolError(
                    f"{dist.name} has installed its own copy of {' and '.join(names)}, which is protected",
                    "discard this container, as a failed build does, and leave that package out; "
                    f"or set {protected.SWITCH}={','.join(names)} for this command, which may break vLLM",
                )
            for name, each in needs(dist):
                if protection.skips(name) or protection.keeps_newer(name, each.specifier):
                    protection.note_skipped(name, normalise(dist.name))
                elif name in protection.raised and protection.installed[name] not in each.specifier:
                    # uv cannot exclude a library for torch alone, so the dry run has not seen this either.
                    raise ToolError(
                        f"{dist.name} needs {each}, and the image's protected version is older",
                        "discard this container, as a failed build does, and leave that package out; "
                        "or add it to an image file, with the library under `unprotect`",
                    )


def _identities(site: Path) -> list[tuple[Path, int]]:
    """A reinstalled package has the same folder with another time."""
    return [(info, info.stat().st_mtime_ns) for info in site.glob("*.dist-info")]
