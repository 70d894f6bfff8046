"""The pins that `--upgrade-package` sets free, and what holds those that do not move."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_images import ui
from vllm_tools.spec import protected
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import Facts
from vllm_tools.spec.requirements import Entry

from .resolver import NoSolution, Resolver


def parse(arguments: Sequence[str]) -> dict[str, str]:
    """Each package's normalised name, with the version specifier asked for or an empty one."""
    wanted = {}
    for argument in arguments:
        try:
            requirement = Requirement(argument)
        except InvalidRequirement:
            requirement = None
        if requirement is None or requirement.url or requirement.marker or requirement.extras:
            raise ToolError(
                f"--upgrade-package cannot read {argument!r}.",
                "Write NAME or NAME==VERSION, such as rich==14.0.0.",
            )
        wanted[str(canonicalize_name(requirement.name))] = str(requirement.specifier)
    return wanted


def require_locked(wanted: Collection[str], locked: Collection[str]) -> None:
    for name in wanted:
        if name not in locked:
            near = difflib.get_close_matches(name, sorted(locked))
            hint = f"Did you mean {' or '.join(near)}? " if near else ""
            raise ToolError(
                f"{name} is not in the locks, so there is no pin to move.",
                f"{hint}To add a package to an image, name it under `packages` in an image file (`vllm-images init`).",
            )


def floors(wanted: Mapping[str, str], upgrade_all: bool, earlier: Mapping[str, str]) -> list[str]:
    """Constraints that keep an upgrade from moving another package back, unless it names a version."""
    upgrading = (wanted or upgrade_all) and not any(wanted.values())
    return [f"{name}>={version}" for name, version in earlier.items()] if upgrading else []


def holders(name: str, version: str, entries: Iterable[Entry]) -> list[str]:
    """The direct requirements that rule out that version, each with its file."""
    return sorted(
        {
            f"{entry.where} allows {name}{entry.requirement.specifier}"
            for entry in entries
            if entry.name == name and not entry.requirement.specifier.contains(version, prereleases=True)
        }
    )


def held(name: str, version: str, reasons: Sequence[str], locked: str = "") -> ToolError:
    keys = f'overrides = ["{name}=={version}"]'
    if protected.is_protected(name, Facts.of_lock("cuda", {})):
        keys += f' and unprotect = ["{name}"]'
    return ToolError(
        f"{name} {f'stays at {locked}, and ' if locked else ''}cannot move to {version}:\n"
        + "\n".join(f"  {reason}" for reason in reasons),
        f"To install it all the same, write {keys} in an image file (`vllm-images init`), and lock that.",
        code="pin-held",
    )


def explain_conflict(wanted: Mapping[str, str], entries: Sequence[Entry], resolver: Resolver) -> None:
    """Raise if a version that was asked for is ruled out by a direct requirement."""
    for name, specifier in wanted.items():
        try:
            version = resolver.describe(name + specifier)[1]
        except NoSolution:
            continue
        if specifier and (reasons := holders(name, version, entries)):
            raise held(name, version, reasons)


def check_moved(
    name: str,
    before: str | None,
    after: str,
    entries: Sequence[Entry],
    resolver: Resolver,
    attempt: Callable[[str], object],
) -> None:
    """Say why a pin is below the index's newest version. One that has not moved at all is an error.

    `attempt` resolves again with one more constraint, so that uv can name a holder that is no direct requirement.
    """
    newest = resolver.describe(name)[1]
    if Version(newest) <= Version(after):
        if after == before:
            ui.say(f"{name} {after} is the newest version on the index.")
        return
    if not (reasons := holders(name, newest, entries)):
        try:
            attempt(f"{name}=={newest}")
            reasons = [
                f"another package would have to move back, which --upgrade-package {name}=={newest} allows"
            ]
        except NoSolution as error:
            reasons = [line.strip().removeprefix("cause: ") for line in error.said.splitlines()[1:]]
    if after == before:
        raise held(name, newest, reasons, after)
    ui.say(held(name, newest, reasons).cause)
