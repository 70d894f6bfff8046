"""What an image file's lock takes over from the earlier one: the release, and the pins."""

from collections.abc import Mapping, Sequence

from packaging.version import Version

from vllm_images import ui
from vllm_images.image_file.check import held_releases
from vllm_images.image_file.model import LATEST
from vllm_images.image_file.stock import Locked, installed
from vllm_images.image_file.wanted import Wanted
from vllm_images.lock.model import Pins, public
from vllm_images.lock.resolver import NoSolution, Resolver
from vllm_tools.spec.devices import RELEASE, VARIANTS, Variant
from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.requirements import Pin


def release(
    wanted: Wanted, variant: Variant, earlier: Sequence[Locked], upgrade: str | None, resolver: Resolver
) -> str:
    """Unless the file names one, the release stays until vLLM is upgraded, to the range in `upgrade`."""
    file, default = wanted.file, RELEASE if wanted.own_triton else variant.release
    if file.release:
        return file.release
    if file.follows_latest and default != RELEASE:
        ui.say(
            f"{variant.name} stays at vLLM {default}, because later releases need triton-cpu in `packages`."
        )
        return default
    stays = earlier and (not earlier[-1].record or earlier[-1].record["inputs"].get(LATEST))
    if upgrade or (file.follows_latest and (upgrade is not None or not stays)):
        try:
            return resolver.describe(f"vllm{upgrade or ''}")[1]
        except NoSolution:
            cause = f"The package index has no vllm{upgrade or ''}."
            raise ToolError(cause, "Name a release that it has, or check PYPI_INDEX.") from None
    held = held_releases(file)
    alike = (held[each.name] for each in VARIANTS if each.name in held and each.release == variant.release)
    found = held.get(variant.name) or next(alike, default)
    return found if upgrade is None else max(found, default, key=Version)


def upgraded(earlier: Sequence[Locked]) -> dict[str, str]:
    """The version that `--upgrade-package` last gave each package."""
    return {name: version for each in earlier for name, version in each.record.get("upgraded", {}).items()}


def _higher(*pins: Pin | None) -> Pin:
    return max(filter(None, pins), key=lambda pin: Version(public(pin.version)))


def pins(wanted: Wanted, release: str | None, stock: Pins, earlier: Sequence[Locked]) -> Pins:
    """A new release brings its own versions, but undoes no upgrade. An override that has ended is undone.

    `release` is None if `earlier` is of another variant, which is carried over as another release is.
    """
    found = {name: pin for each in earlier for name, pin in installed(each.files).items()} | stock
    fixes, overrides = upgraded(earlier), {entry.name: str(entry.requirement) for entry in wanted.overrides}
    for each in sorted(earlier, key=lambda each: each.release != release):
        had, was = installed(each.files), installed(each.stock)
        if each.record and set(each.record["inputs"]["overrides"]) != set(overrides.values()):
            ended = each.record["overrides"].keys() - overrides.keys() - fixes.keys()
            had = {name: pin for name, pin in had.items() if name not in ended}
        if each.release == release:
            found |= had
        else:
            ahead = [pin for name, pin in had.items() if _higher(was.get(name), pin) is not was.get(name)]
            for pin in (*ahead, *map(Pin, fixes, fixes.values())):
                found[pin.name] = _higher(found.get(pin.name), pin)
    return found


def least(start: Pins, had: Pins, fixes: Mapping[str, str]) -> dict[str, str]:
    """The versions below which a package goes only if a requirement demands it."""
    return {
        name: min(public(pin.version), public((start if name in fixes else had)[name].version), key=Version)
        for name, pin in start.items()
        if name in had
    }
