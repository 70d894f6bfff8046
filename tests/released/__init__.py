"""What the last release offered. Nothing in `snapshot/` may disappear; `make snapshot` renews it at a release."""

from pathlib import Path

SNAPSHOT = Path(__file__).parent / "snapshot"


def names(file):
    return set((SNAPSHOT / file).read_text().splitlines())
