"""Adds a request to the image: constraints, the guard's dry run, hashes, the install and the record."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

from vllm_tools.image.install import pylock, request
from vllm_tools.image.install.add import record
from vllm_tools.image.install.guard import Target
from vllm_tools.image.install.guard.uv_command import Command, image_uv, with_options
from vllm_tools.image.install.guard.uv_guard import Guarded, blamed, mistagged, quoted
from vllm_tools.image.verify.gate.dependencies import unmet
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.extras import ignored_ranges, refuse_unusable
from vllm_tools.spec.facts import normalise
from vllm_tools.spec.requirements import Pin


class Request(NamedTuple):
    requirements: Sequence[str]
    files: Sequence[Path] = ()
    constraints: Sequence[Path] = ()
    upgrade: bool = False
    override: bool = False


def add(asked: Request, target: Target) -> list[Pin]:
    request.spool({*asked.files, *asked.constraints})
    with tempfile.TemporaryDirectory(prefix="vllm-add-") as scratch:
        addition = _Addition(asked, target, Path(scratch))
        versions = addition.plan()
        refuse_unusable(
            versions, [each.name for each in addition.named if str(each.specifier).startswith("==")]
        )
        hashes = addition.install(versions) if versions else {}
    installed = record.environment(target).installed
    addition.guard.finish([installed[name].info for name in hashes])
    pins = [Pin(name, installed[name].version, digests) for name, digests in sorted(hashes.items())]
    record.write(target, pins, override=asked.override)
    return pins


class _Addition:
    def __init__(self, asked: Request, target: Target, scratch: Path) -> None:
        self.asked, self.image = asked, record.environment(target)
        self.versions = {name: dist.version for name, dist in self.image.installed.items()}
        self.upgrades = asked.upgrade or asked.override
        self.files = [self.as_requirements(file, scratch / f"{n}.txt") for n, file in enumerate(asked.files)]
        self.wanted = [each for text in asked.requirements for each in request.parse_argument(text)]
        self.wanted += [each for file in self.files for each in request.read(file)]
        self.wanted += [each for file in asked.constraints for each in request.read(file, constraint=True)]
        self.named = [each for each in self.wanted if each.name and not each.constraint]

        files = [f"--requirements={file}" for file in self.files]
        command = Command(image_uv(target), ["pip", "install", *files, "--", *asked.requirements])
        self.guard = guard = Guarded(target, command, scratch, skipping=self.upgrades)
        guard.protection.lifting = "and pass --override"
        guard.inputs += asked.constraints
        guard.share_a_cache(always=True)
        guard.prepare_install(ranges=[])
        guard.settings += [f"--python={target.venv}/bin/python", f"--config-file={scratch}/uv.toml"]
        guard.settings += [f"--constraints={file.absolute().as_uri()}" for file in asked.constraints]

    def as_requirements(self, file: Path, copy: Path) -> Path:
        """A pylock.toml's installed packages are asked for by version, so that the installed build counts."""
        if (locked := request.read_pylock(file)) is None:
            return file
        there = {(name, each) for name, v in self.versions.items() for each in (v, v.partition("+")[0])}
        lines = [f"{name}=={version}" if (name, version) in there else line for name, version, line in locked]
        copy.write_text("\n".join(lines), encoding="utf-8")
        return copy

    def set_aside(self, moving: set[str]) -> None:
        """uv would enforce what the image leaves unmet, and would fetch what a package requires by URL."""
        cuts = [
            (each.asker, each.name)
            for each in unmet(self.image)
            if each.on_purpose or each.name not in moving
        ]
        for asker, dist in self.image.installed.items():
            for text in dist.requires:
                name = normalise(re.split(r"[^\w.-]", text)[0])
                if name in self.guard.skipped or ("@" in text and name in self.versions):
                    cuts.append((asker, name))
        packages = [(f'name = "{asker}", version = "{self.versions[asker]}"', [name]) for asker, name in cuts]
        ignored = ignored_ranges(self.guard.protection.facts.extras)
        packages += [(f'name = "{asker}"', list(names)) for asker, names in ignored.items()]
        tables = [f"{{ package = {{ {package} }}, dependencies = {names} }}" for package, names in packages]
        self.guard.write("uv.toml", [f"exclude-dependencies = [{', '.join(tables)}]"])
        self.guard.excluded |= set(mistagged(self.guard.target)) - moving

    def plan(self) -> dict[str, str]:
        """The versions to install."""
        guard = self.guard
        ordinary = [each for each in self.named if not guard.protection.guards(each.name)]
        moving = {each.name for each in ordinary if self.upgrades or not guard.is_installed(each)}
        self.set_aside(moving)
        if self.asked.override:
            overrides = guard.write("overrides.txt", (each.text for each in self.named))
            guard.settings.append(f"--overrides={overrides.as_uri()}")
        if self.upgrades:  # With all that is installed in the request, uv keeps every requirement met.
            provided = Distribution.at(self.image.installed["vllm"].info).metadata.get_all(
                "Provides-Extra", []
            )
            extras = ",".join(extra for extra in guard.protection.facts.extras if extra in provided)
            everything = guard.write("installed.txt", [*self.versions, f"vllm[{extras}]"])
            options = [f"--requirements={everything}", *(f"--upgrade-package={name}" for name in moving)]
        else:
            pins = guard.write("installed.txt", map("==".join, self.versions.items()))
            options = [f"--constraints={pins.as_uri()}"]
        try:
            versions = self.dry_run(options)
        except subprocess.CalledProcessError as failed:
            raise self.refusal(blamed(failed.stderr, self.versions), failed.stderr) from None
        sys.stderr.writelines(guard.warnings)
        # A path, a URL or UV_OVERRIDE can get past a constraint.
        if not self.upgrades and (replaced := sorted(versions.keys() & self.versions)):
            raise self.refusal(replaced, "")
        return versions

    def dry_run(self, options: list[str]) -> dict[str, str]:
        """uv asks the index about installed packages too, and a local wheel must install with no network."""
        if not self.upgrades and (located := {each.name for each in self.named if each.is_located}):
            with suppress(ToolError, subprocess.CalledProcessError):
                if (versions := self.guard.plan(*options, "--offline")).keys() <= located:
                    return versions
        return self.guard.plan(*options)

    def refusal(self, names: list[str], said: str) -> ToolError:
        cause = f"this would replace {', '.join(f'{name} {self.versions[name]}' for name in names)}"
        fix = "pass --upgrade, which lets installed packages change; or choose versions that fit the image"
        if not names:
            cause = "uv cannot resolve the request"
            fix = "correct what uv names: a requirement, a file, or the index, its certificate or its credentials"
        elif self.upgrades:
            cause = "no versions fit both the request and the installed packages"
            fix = f"choose one that they allow; or pass --override, and name the version of {' and '.join(names)}"
        return ToolError(f"{cause}\n{quoted(said)}".rstrip(), fix)

    def chosen_files(self, compiling: list[str]) -> set[str]:
        """The hash of each package's file for this machine. uv does not say afterwards which file it took."""
        result = self.guard.uv([*compiling[:2], "--format=pylock.toml", *compiling[2:]])
        locked = [] if result.returncode else pylock.read(result.stdout, Path("pylock.toml"), Path.cwd())
        return {digest for each in locked for digest in re.findall(r"--hash=sha256:(\w+)", each.line)}

    def install(self, versions: dict[str, str]) -> dict[str, list[str]]:
        """Gives the hashes of each package. Those in the user's files count instead of the index's."""
        guard = self.guard
        guard.excluded |= self.versions.keys() - versions.keys()
        pins = [f"{name}=={version}" for name, version in versions.items() if version != "unknown"]
        sources = [guard.write("new.txt", [*self.asked.requirements, *pins]), *self.files]
        compiling = ["pip", "compile", "--generate-hashes", *guard.settings, "--", *map(str, sources)]
        result = guard.uv(compiling)
        if result.returncode:
            raise self.refusal([], result.stderr)
        found = {each.name: each for each in request.read(guard.write("hashed.txt", [result.stdout]))}
        several = any(len(each.hashes) > 1 for each in (*found.values(), *self.wanted))
        chosen = self.chosen_files(compiling) if several else set()
        hashes, lines = {}, []
        for name in versions:
            given = [entry.hashes for entry in self.wanted if entry.name == name and entry.hashes]
            if not ((each := found.get(name)) and each.hashes):
                raise ToolError(
                    f"{name} has no hash to lock: a folder, a checkout or an editable install cannot be added",
                    "build a wheel from it with `uv build --wheel`, and add the wheel",
                )
            if not (digests := sorted(frozenset.intersection(*given or [each.hashes]))):
                raise ToolError(
                    f"the entries for {name} have no hash in common",
                    "keep one of them, or give them markers that exclude each other",
                )
            digests = [each for each in digests if each.removeprefix("sha256:") in chosen] or digests
            hashes[name] = [digest.removeprefix("sha256:") for digest in digests]
            lines.append(" --hash=".join([each.text, *digests]))
        # The user's files stay in the command for their index options. The last entry's hashes count.
        options = [
            "--no-deps",
            "--verify-hashes",
            "--link-mode=copy",
            f"-r{guard.write('hashed.txt', lines)}",
        ]
        if (result := guard.uv(with_options(guard.command.arguments, *guard.settings, *options))).returncode:
            raise ToolError(
                f"uv could not install the new packages\n{quoted(result.stderr)}",
                "for a hash mismatch, check your file and the index; for a failed build, add a prebuilt wheel",
            )
        return hashes
