"""Every requirement of every installed package, with the extras that they ask of each other."""

import re
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion

from vllm_tools.facts import normalise
from vllm_tools.findings import Finding, capped, counted
from vllm_tools.gate.environment import Distribution, Environment


def check(environment: Environment) -> Finding:
    facts = environment.facts
    left_out = facts.left_out if facts else {}
    details, excused = set(), set()
    for asker, requirement in _requirements(environment):
        name = normalise(requirement.name)
        dist, wanted = environment.installed.get(name), _versions(requirement)
        # triton-cpu has its own version line, so whoever supplies the wheel chooses the version.
        any_version = facts is not None and name == "triton" and name in facts.wheelhouse
        if dist and (any_version or _satisfies(dist, wanted)):
            continue
        if name in left_out and not dist:
            excused.add(name)
        else:
            found = f"{dist.version} is installed" if dist else "it is not installed"
            details.add(f"{asker} needs {name}{wanted}, and {found}")
    if not details:
        note = f" (left out on purpose: {', '.join(sorted(excused))})" if excused else ""
        return Finding("dependencies", "ok", f"all are met{note}")
    return Finding(
        "dependencies",
        "fault" if facts else "warning",  # Other people's images do not say what they leave out on purpose.
        counted(len(details), "unmet requirement"),
        capped(sorted(details), 40),
        "install what is missing, or choose versions that fit together",
    )


def _requirements(environment: Environment) -> Iterator[tuple[str, Requirement]]:
    """Each requirement in force, and who has it."""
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
                yield asker, requirement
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
