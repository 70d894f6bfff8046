"""Where a test requirement and an upgrade conflict, the test requirement gives way."""

from collections.abc import Collection, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

FOR_TESTS = ("test", "dev")
Groups = dict[str, list[str]]


def shipped_groups(groups: Groups) -> Groups:
    return {name: lines for name, lines in groups.items() if name not in FOR_TESTS}


def loosened(groups: Groups, names: Collection[str]) -> Groups:
    """`groups`, in which the tests accept any version of these packages."""

    def loosen(line: str) -> str:
        requirement = Requirement(line)
        if canonicalize_name(requirement.name) in names:
            requirement.specifier = SpecifierSet()
        return str(requirement)

    return groups | {name: list(map(loosen, groups[name])) for name in FOR_TESTS}


def unmet(groups: Groups, chosen: Mapping[str, str]) -> set[str]:
    """The packages whose chosen version a direct test requirement rules out."""
    requirements = (Requirement(line) for name in FOR_TESTS for line in groups[name])
    return {
        name
        for each in requirements
        if (name := canonicalize_name(each.name)) in chosen
        and not each.specifier.contains(chosen[name], prereleases=True)
    }
