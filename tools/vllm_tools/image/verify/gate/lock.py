"""The installed set against the effective lock."""

from collections import defaultdict

from packaging.utils import canonicalize_version

from vllm_tools.image.verify.gate.environment import Distribution, Environment
from vllm_tools.spec import changes, protected
from vllm_tools.spec.changes import ADDED
from vllm_tools.spec.findings import Finding, capped, counted
from vllm_tools.spec.requirements import Pin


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
    details += _without_consent(environment)
    if not details:
        summary = f"exactly the lock's {counted(len(locked), 'package')} installed"
        lifted = {name: change._replace(overrides=()) for name, change in environment.changes.items()}
        if notices := changes.notices(lifted):
            summary += f", with {counted(len(notices), 'protected package')} changed under {protected.SWITCH}"
            return Finding("lock", "warning", summary, notices)
        return Finding("lock", "ok", summary)
    return Finding(
        "lock",
        "fault",
        f"{counted(len(details), 'difference')} between the installed packages and the lock",
        capped(details, 40),
        "run `vllm-add --record` as root to accept what pip or uv has changed; change a protected package with "
        "`vllm-images lock RELEASE --upgrade-package NAME==VERSION` or a wheelhouse wheel",
    )


def _without_consent(environment: Environment) -> list[str]:
    """The check of the plan skips what vllm-add has recorded, so the protected packages are checked here."""
    if not (facts := environment.facts):
        return []
    recorded = environment.changes
    changed = {name for name, change in recorded.items() if change.built != change.now}
    # vllm-add of version 0.1.0 kept no record, and could add one of NVIDIA's wheels.
    changed |= {
        pin.name
        for pin in environment.lock or []
        if pin.file == ADDED and (pin.name in recorded or not protected.is_nvidia(pin.name))
    }
    return [
        f"{name} is protected, and was changed without {protected.SWITCH}"
        for name in sorted(changed)
        if protected.is_protected(name, facts) and not (name in recorded and recorded[name].unprotected)
    ]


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
