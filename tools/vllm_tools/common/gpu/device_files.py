"""The GPU's device files that this user may not open. SUSE and Gentoo keep them for one group."""

import glob
import os
import stat
from collections.abc import Mapping

from vllm_tools.spec.advice import advise

_PATTERNS = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia[0-9]*")
# How a group appears that the container's user namespace does not map.
_UNMAPPED = 65534


def present(root: str = "") -> bool:
    """WSL has /dev/dxg instead of NVIDIA's files."""
    return any(glob.glob(glob.escape(root) + pattern) for pattern in ("/dev/nvidia[0-9]*", "/dev/dxg"))


def closed(root: str = "") -> list[str]:
    paths = (path for pattern in _PATTERNS for path in sorted(glob.glob(glob.escape(root) + pattern)))
    return [path for path in paths if not os.access(path, os.R_OK | os.W_OK)]


def explain(paths: list[str], environ: Mapping[str, str]) -> tuple[str, str]:
    """The cause and the fix."""
    statuses = [os.stat(path) for path in paths]
    first = statuses[0]
    cause = (
        f"user {os.getuid()} may not open {', '.join(paths)} "
        f"(owner {first.st_uid}, group {first.st_gid}, mode {stat.S_IMODE(first.st_mode):04o})"
    )
    groups = sorted({status.st_gid for status in statuses})
    if not all(status.st_mode & 0o060 == 0o060 for status in statuses):
        return cause, "on the host, let a group read and write these files, and give the container that group"
    if set(groups) <= {os.getgid(), *os.getgroups()}:
        return cause, advise("gpu-denied", environ)
    if _UNMAPPED in groups:
        return cause, advise("gpu-unmapped-group", environ)
    flags = " ".join(f"--group-add {group}" for group in groups)
    return cause, advise("gpu-group", environ, groups=groups, flags=flags)
