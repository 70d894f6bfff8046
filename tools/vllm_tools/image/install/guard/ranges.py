"""The version ranges that installed packages ask for, above all vLLM."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import Distribution

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_tools.image.install.guard import Target
from vllm_tools.spec.facts import normalise

Ranges = list[tuple[str, SpecifierSet]]


def fits(version: str, specifier: object) -> bool:
    """What is no version or no range gets the benefit of the doubt."""
    with suppress(ValueError):
        return SpecifierSet(str(specifier)).contains(Version(version), prereleases=True)
    return True


def needs(dist: Distribution) -> Iterator[tuple[str, Requirement]]:
    for text in dist.requires or []:
        with suppress(ValueError):
            each = Requirement(text)
            if not each.marker or each.marker.evaluate({"extra": ""}):
                yield normalise(each.name), each


def vllms_ranges(target: Target) -> Ranges:
    """What vLLM requires of the installed packages, where that is met and not lifted."""
    protection, vllm = target.protection(), target.infos.get("vllm")
    return [
        (name, each.specifier)
        for name, each in (needs(Distribution.at(vllm)) if vllm and not protection.lifts("vllm") else ())
        if name in protection.installed and fits(protection.installed[name], each.specifier)
        if not protection.lifts(name)
    ]


def excludes(ranges: Ranges, name: str, version: str) -> bool:
    return any(name == each and not fits(version, allowed) for each, allowed in ranges)
