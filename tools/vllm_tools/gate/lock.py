"""The installed set against the effective lock."""

from collections import defaultdict

from packaging.utils import canonicalize_version

from vllm_tools.facts import Pin
from vllm_tools.findings import Finding, capped, counted
from vllm_tools.gate.environment import Distribution, Environment


def check_duplicates(environment: Environment) -> Finding:
    """A copy in a later site folder is only shadowed; two in one folder share their files."""
    folders = defaultdict(list)
    for dist in environment.distributions:
        # Debian ships some packages with an egg-info beside the dist-info.
        if dist.info.suffix == ".dist-info":
            folders[dist.site, dist.name].append(dist.info.name)
    details = [f"{name}: {' and '.join(infos)}" for (_, name), infos in folders.items() if len(infos) > 1]
    if not details:
        return Finding("duplicates", "ok", "each package is installed once")
    return Finding(
        "duplicates",
        "fault",
        f"{counted(len(details), 'package')} installed more than once",
        capped(details, 40),
        "remove the step that copies or unpacks one version over another",
    )


def check_lock(environment: Environment) -> Finding:
    if environment.lock is None:
        return Finding("lock", "skipped", "the image has no lock to compare with")
    locked = defaultdict(list)
    for pin in environment.lock:
        locked[pin.name].append(pin)
    details = [
        difference
        for name in sorted({*locked, *environment.installed})
        if (difference := _difference(name, locked[name], environment.installed.get(name)))
    ]
    if not details:
        return Finding("lock", "ok", f"exactly the lock's {counted(len(locked), 'package')} installed")
    return Finding(
        "lock",
        "fault",
        f"{counted(len(details), 'difference')} between the installed packages and the lock",
        capped(details, 40),
        "add packages with `vllm-add`, not pip or uv; change a version with "
        "`vllm-images lock RELEASE --upgrade-package NAME==VERSION` or a wheelhouse wheel",
    )


def _difference(name: str, pins: list[Pin], dist: Distribution | None) -> str | None:
    versions = {canonicalize_version(pin.version) for pin in pins}
    wanted = " and ".join(f"{pin.version} ({pin.file})" for pin in pins)
    if len(versions) > 1:
        return f"{name} is locked twice: {wanted}"
    if dist is None:
        return f"{name} {wanted} is locked and not installed"
    if not pins:
        return f"{dist} is installed and not locked"
    if canonicalize_version(dist.version) not in versions:
        return f"{dist} is installed, and the lock has {wanted}"
    return None
