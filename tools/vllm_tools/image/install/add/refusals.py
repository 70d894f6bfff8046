"""Says why a request cannot be added, who asks for what, and what would allow it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

from vllm_tools.image.install.add.image import Image
from vllm_tools.image.install.add.resolver import Package, Resolution, Resolver, Unresolved
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.protected import SWITCH

# How uv writes a requirement in an explanation: name[extras]{marker}>=1,<2
_CLAUSE = r"[=!<>~]=?=?\d[\w.+!*]*(?<!\.)"
_MENTION = re.compile(rf"([\w.-]+)(?:\[[^]]*\])?(?:\{{[^}}]*\}})?({_CLAUSE}(?:, ?{_CLAUSE})*)")
_OTHER_URL = re.compile(r"conflicting URLs for package `([^`]+)`")


def check(resolution: Resolution, resolver: Resolver) -> None:
    """Refuse a resolution that keeps every pin and is still not fit to install."""
    image, packages = resolver.image, resolution.packages
    if unwanted := [name for name in packages if name in image.left_out]:
        lines = [f"  {_chain(resolution, name)}: {image.left_out[name]}" for name in unwanted]
        fix = (
            "choose a version that does not need it, or use `pip install`, which installs the rest without it"
        )
        if "triton" in unwanted:
            fix = f"{fix}. Or build the image with triton-cpu: `vllm-images build --wheelhouse DIR`"
        cause = f"this would install {', '.join(unwanted)}, which the image leaves out on purpose"
        raise ToolError("\n".join([cause, *lines]), fix)
    if added := [name for name in packages if name not in image.versions and image.protection.guards(name)]:
        raise image.protection.refusal(added, "\n".join(f"  {_chain(resolution, name)}" for name in added))
    # A path, a URL or UV_OVERRIDE can get past a constraint.
    if replaced := [
        name
        for name, package in packages.items()
        if name in image.versions
        and not resolver.is_stub(package)
        and (name in image.present or not _allows(f"=={image.versions[name]}", _version(package)))
    ]:
        raise _replacement(resolution, replaced, image, "")
    if not all(package.hashes for package in packages.values()):
        raise ToolError(
            "a folder, a checkout or an editable install cannot be added, because it has no hash to lock",
            "build a wheel from it with `uv build --wheel`, and add the wheel",
        )


def diagnose(reason: str, resolver: Resolver) -> ToolError:
    """Free the pins that uv blames until it finds a solution, to learn which versions would do."""
    image = resolver.image
    blamed: dict[str, str] = {}
    reasons = [reason]
    while more := {name: spec for name, spec in _blamed(reasons[-1], image).items() if name not in blamed}:
        blamed |= more
        try:
            resolution = resolver.resolve(freed=blamed)
        except Unresolved as failure:
            reasons.append(str(failure))
            continue
        if replaced := [name for name in blamed if name in resolution.packages]:
            return _replacement(resolution, replaced, image, "\n".join(reasons))
    if first := _blamed(reason, image):
        wanted = {name: spec if re.fullmatch(r"==[\w.!+]+", spec) else "" for name, spec in first.items()}
        have = ", ".join(f"{name} {image.versions[name]}" for name in first)
        return ToolError(
            f"this would replace {have}, and no wheel that would fit was found on the index\n{reason}",
            _allowing(wanted, image),
        )
    return unresolved(reason)


def unresolved(reason: str) -> ToolError:
    return ToolError(
        f"uv cannot resolve the request\n{reason}",
        "correct what uv names: a requirement, a file (save it as UTF-8), "
        "or the index, its certificate or its credentials",
    )


def _blamed(reason: str, image: Image) -> dict[str, str]:
    return blamed_in(reason, image.versions)


def blamed_in(reason: str, versions: Mapping[str, str]) -> dict[str, str]:
    """The packages of which uv's explanation wants another version, each with the range that it wants."""
    return {name: "" for name in _OTHER_URL.findall(reason) if name in versions} | {
        name: spec
        for name, spec in _MENTION.findall(reason)
        if name in versions and not _allows(spec, versions[name])
    }


def _allows(spec: str, version: str) -> bool:
    try:
        return SpecifierSet(spec).contains(version, prereleases=True)
    except ValueError:
        return True


def _replacement(resolution: Resolution, names: list[str], image: Image, reasons: str) -> ToolError:
    packages = resolution.packages
    culprits = {name: _culprit(packages[name], reasons, image) for name in names}
    # What a replaced package asks for in turn is a consequence, and the lock command will find it.
    causes = [name for name in names if culprits[name] not in names] or names
    lines = [
        f"  {_chain(resolution, culprit)} -> {_label(packages[name])}"
        if (culprit := culprits[name])
        else f"  {_chain(resolution, name)}"
        for name in causes
    ]
    have = ", ".join(f"{name} {image.versions[name]}" for name in causes)
    wanted = {name: f"=={packages[name].version}" if packages[name].version else "" for name in causes}
    return ToolError("\n".join([f"this would replace {have}", *lines]), _allowing(wanted, image))


def _culprit(package: Package, reasons: str, image: Image) -> str | None:
    """Many may need the package. At fault is the first that, in uv's words, depends on another version."""
    clauses = re.split(r"\bdepends? on\b", reasons)
    for before, after in pairwise(clauses):
        subjects = [word for word in re.findall(r"[\w.-]*\w", before) if word in package.parents]
        objects = re.split(r"we can conclude|you require", after)[0]
        if subjects and package.name in _blamed(objects, image):
            return str(subjects[-1])
    return None


def _allowing(wanted: dict[str, str], image: Image) -> str:
    """The fix. vLLM is the release itself, and triton-cpu and wheelhouse wheels do not come from the lock."""
    fixes = ["choose versions that fit the image"]
    guarded = sorted(filter(image.protection.guards, wanted))
    if not guarded:
        fixes.insert(0, "pass --upgrade, which may change installed packages within what vLLM allows")
    own = {*image.facts.wheelhouse, *(["triton"] if image.facts.device == "cpu" else [])}
    if upgrades := [f"--upgrade-package {name}{spec}" for name, spec in wanted.items() if name != "vllm"]:
        fixes.append(f"run `vllm-images lock {image.facts.release} {' '.join(upgrades)}` and rebuild")
    if supplied := sorted(own & set(wanted)):
        fixes[-1] += f", with a matching wheel of {', '.join(supplied)} in the wheelhouse"
    if "vllm" in wanted:
        release = wanted["vllm"].removeprefix("==") or "RELEASE"
        fixes.append(f"build that vLLM with `vllm-images build --release {release}`")
    if guarded:
        fixes.append(f"set {SWITCH}={','.join(guarded)} and pass --override, which may break vLLM")
    return "; or ".join(fixes)


def _chain(resolution: Resolution, name: str) -> str:
    """The shortest way from the request down to `name`."""
    packages = resolution.packages
    paths, seen = [[name]], {name}
    for path in paths:
        if packages[path[0]].requested:
            break
        parents = [parent for parent in packages[path[0]].parents if parent not in seen]
        paths += [[parent, *path] for parent in parents]
        seen.update(parents)
    return " -> ".join(["your request", *(_label(packages[step]) for step in path)])


def _label(package: Package) -> str:
    extras = f"[{package.extras}]" if package.extras else ""
    return f"{package.name}{extras} {_version(package)}".rstrip()


def _version(package: Package) -> str:
    with suppress(ValueError):
        return str(parse_wheel_filename(unquote(package.requirement).rpartition("/")[2])[1])
    return package.version
