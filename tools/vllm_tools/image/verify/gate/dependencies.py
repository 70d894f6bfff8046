"""Every requirement of every installed package, with the extras that they ask of each other."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion

from vllm_tools.image.verify.gate.environment import Distribution, Environment
from vllm_tools.spec import libraries, protected
from vllm_tools.spec.changes import ADDED, FROM_IMAGE_FILE
from vllm_tools.spec.extras import ignored_ranges
from vllm_tools.spec.facts import normalise
from vllm_tools.spec.findings import Finding, Status, capped, counted


class Unmet(NamedTuple):
    asker: str
    name: str
    need: str  # Such as "vllm 0.35.0 needs transformers<5.26".
    on_purpose: bool
    gives_way: bool = False  # A package that only the tests use wants another version of one that ships.
    by_extra: bool = False  # One of the image's extras ignores this range.


def check(environment: Environment) -> Finding:
    faults, overridden, given_way, excused, raised = set(), set(), set(), set(), set()
    for _, name, need, on_purpose, gives_way, by_extra in unmet(environment):
        dist, change = environment.installed.get(name), environment.changes.get(name)
        line = f"{need}, and {f'{dist.version} is installed' if dist else 'it is not installed'}"
        if by_extra:
            overridden.add(line)
        elif on_purpose and not dist:
            excused.add(name)
        elif change and need in change.overrides and change.now == (dist.version if dist else ""):
            overridden.add(line)
        elif on_purpose:
            raised.add(str(dist))
        elif gives_way:
            given_way.add(line)
        else:
            faults.add(line)
    if faults:
        # Other people's images do not say what they leave out on purpose.
        status: Status = "fault" if environment.facts else "warning"
        fix = "install what is missing, or choose versions that fit together"
        if environment.facts:
            fix += "; `vllm-add --record --override` accepts them as they are"
        return Finding(
            "dependencies", status, counted(len(faults), "unmet requirement"), capped(sorted(faults), 40), fix
        )
    note = f" (left out on purpose: {', '.join(sorted(excused))})" if excused else ""
    note += f" (newer than pinned, on purpose: {', '.join(sorted(raised))})" if raised else ""
    if overridden or given_way:
        parts = [f"{counted(len(overridden), 'requirement')} overridden"] if overridden else []
        parts += [f"{counted(len(given_way), 'test requirement')} set aside"] if given_way else []
        details = capped(sorted(overridden | given_way), 40)
        return Finding("dependencies", "warning", ", and ".join(parts) + note, details)
    return Finding("dependencies", "ok", f"all are met{note}")


def unmet(environment: Environment) -> Iterator[Unmet]:
    facts = environment.facts
    lock = environment.lock or []
    added = {pin.name for pin in lock if pin.file in (ADDED, FROM_IMAGE_FILE)}
    shipped = {pin.name for pin in lock if pin.file not in ("test.txt", "dev.txt")}
    for_tests = {pin.name for pin in lock} - shipped
    ignored = ignored_ranges(facts.extras if facts else [])
    for asker, label, requirement in _requirements(environment):
        name = normalise(requirement.name)
        dist, wanted = environment.installed.get(name), _versions(requirement)
        # The installers skip these for the user's packages. triton-cpu has its own version line.
        skipped = facts is not None and asker in added and protected.is_skipped(name, facts, bool(dist))
        any_version = facts is not None and name == "triton" and name in facts.wheelhouse
        if not (dist and (skipped or any_version or _satisfies(dist, wanted))):
            left_out = facts is not None and name in facts.left_out
            gives_way = bool(dist) and asker in for_tests and name in shipped
            by_extra = bool(dist) and name in ignored.get(asker, ())
            raised = dist is not None and libraries.is_raised(
                name, dist.version, str(wanted), environment.device
            )
            on_purpose = by_extra or raised or (not dist and (skipped or left_out))
            yield Unmet(asker, name, f"{label} needs {name}{wanted}", on_purpose, gives_way, by_extra)


def _requirements(environment: Environment) -> Iterator[tuple[str, str, Requirement]]:
    """Each requirement in force, after the name and the label of the package that has it."""
    pending = [(name, "") for name in environment.installed]
    pending += [("vllm", normalise(extra)) for extra in environment.facts.extras] if environment.facts else []
    parsed = {name: list(_parse(dist)) for name, dist in environment.installed.items()}
    seen = set()
    while pending:
        name, extra = item = pending.pop()
        if item in seen or name not in parsed:
            continue
        seen.add(item)
        asker = f"{name}{f'[{extra}]' if extra else ''} {environment.installed[name].version}"
        for requirement in parsed[name]:
            if _applies(requirement, extra) and not (extra and _applies(requirement, "")):
                yield name, asker, requirement
                pending += [(normalise(requirement.name), normalise(more)) for more in requirement.extras]


def _parse(dist: Distribution) -> Iterator[Requirement]:
    for text in dist.requires:
        try:
            yield Requirement(text)
        except InvalidRequirement:
            # Old wheels hold ranges such as `>=3.6.*`, which uv installs. The package must still be there.
            if relaxed := _without_versions(text):
                yield relaxed


def _without_versions(text: str) -> Requirement | None:
    head, semicolon, marker = text.partition(";")
    try:
        return Requirement(re.split(r"[(<>=!~@]", head)[0] + semicolon + marker)
    except InvalidRequirement:
        return None


def _applies(requirement: Requirement, extra: str) -> bool:
    try:
        return requirement.marker is None or requirement.marker.evaluate({"extra": extra})
    except ValueError:  # Such as a comparison with a kernel release that is no version.
        return False


def _versions(requirement: Requirement) -> SpecifierSet:
    """A URL stands for the version in its file name, if it has one."""
    if not requirement.url:
        return requirement.specifier
    try:
        filename = unquote(urlsplit(requirement.url).path).rpartition("/")[2]
        return SpecifierSet(f"=={parse_wheel_filename(filename)[1]}")
    except (InvalidWheelFilename, InvalidVersion):
        return SpecifierSet()


def _satisfies(dist: Distribution, wanted: SpecifierSet) -> bool:
    try:
        return not wanted or wanted.contains(dist.version, prereleases=True)
    except InvalidVersion:
        return False
