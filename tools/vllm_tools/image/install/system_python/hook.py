"""Puts the image's packages before the system's and the user's, or takes them away from a program of Debian's.

A .pth file imports a copy of this file in Debian's Python, and in each environment with --system-site-packages.
"""

import os
import site
import sys

_IMAGES = f"/opt/venv/lib/python3.{sys.version_info.minor}/site-packages"
_DEBIANS = "/usr/lib/python3/dist-packages"
_PROGRAMS = ("/usr/bin/", "/usr/games/", "/usr/lib/", "/usr/libexec/", "/usr/sbin/", "/usr/share/")


def _has(folder: str, module: str) -> bool:
    return os.path.isdir(f"{folder}/{module}") or os.path.isfile(f"{folder}/{module}.py")


def _runs_debians_program() -> bool:
    """Those are written for Debian's versions of their libraries."""
    if not sys.orig_argv:  # Python is embedded, as in gdb.
        return True
    if sys.argv[0] == "-m":
        word = sys.orig_argv[-len(sys.argv)]
        module = (word.partition("m")[2] if word.startswith("-") else word).partition(".")[0]
        return _has(_DEBIANS, module) and not _has(_IMAGES, module)
    return sys.argv[0] not in ("", "-", "-c") and os.path.realpath(sys.argv[0]).startswith(_PROGRAMS)


if _IMAGES in sys.path:
    sys.path.remove(_IMAGES)
    if sys.prefix != sys.base_prefix or not _runs_debians_program():
        _later = (site.USER_SITE, os.path.dirname(__file__))
        sys.path.insert(min(sys.path.index(each) for each in _later if each in sys.path), _IMAGES)
        site.addsitedir(_IMAGES)  # For its own .pth files.
