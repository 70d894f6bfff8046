"""Known faults of published wheels that do no harm.

This is Python, not a data file, because the doctor imports the gate from a zip.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple


class Overlap(NamedTuple):
    path: str  # A glob, relative to site-packages.
    owners: set[str]
    reason: str


# Files that differ from their RECORD in the wheel itself, by package and version.
STALE_RECORDS = {
    "decord 0.6.0": ("*.dist-info/top_level.txt", "the wheel holds 7 bytes and records 17; no code reads it"),
    "pynvvideocodec 2.0.4": (
        "*/PyNvVideoCodec_1[23]?.*.so",
        "both extensions are 36 kB larger than recorded",
    ),
}

# Paths that several distributions may own with different contents. The file on disk must still be one owner's.
ALLOWED_OVERLAPS = [
    Overlap(
        "build_backend.py",
        {"flashinfer-python", "torch-c-dlpack-ext"},
        "each ships its own build script by accident; nothing imports it after the build",
    ),
    *(
        Overlap(
            f"*/bin/{program}", {"nixl-cu12", "nixl-cu13"}, "`nixl` requires both; vLLM runs neither's copy"
        )
        for program in ("nixl_etcd_example", "nixl_example", "telemetry_reader")
    ),
]

# Top-level modules that may be shadowed.
SHADOWABLE_MODULES = {
    # Wheels ship these by accident and never import them, and users' own code often has the same names.
    *("benchmarks", "build_backend", "build_utils", "docs", "examples", "scripts", "test", "tests", "tools"),
    # pytest's fallback, which is meant to give way to the package of that name.
    "py",
}


def record_is_stale(path: str, owner: str) -> bool:
    return owner in STALE_RECORDS and fnmatchcase(path, STALE_RECORDS[owner][0])


def overlap_is_allowed(path: str, owners: set[str]) -> bool:
    return any(fnmatchcase(path, entry.path) and owners <= entry.owners for entry in ALLOWED_OVERLAPS)
