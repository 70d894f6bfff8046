"""How an image differs from what was built, as `vllm-add` has recorded it in lock/changes.json.

The launcher imports this on every start, so it uses only the standard library.
"""

import json
from pathlib import Path
from typing import NamedTuple

from vllm_tools.spec.errors import ToolError
from vllm_tools.spec.facts import LOCK_FOLDER

FILE = "changes.json"
ADDED = "added.txt"  # The pins of the packages that were added or changed.
FROM_IMAGE_FILE = "additions.txt"  # The pins that an image file added. They are part of what was built.
FORMAT = 1
LABEL = "vllm-images.overrides"


class Change(NamedTuple):
    built: str  # The version that the image was built with. Empty if it had none.
    now: str  # Empty if the package is not installed.
    overrides: tuple[str, ...] = ()  # The requirements that `now` does not meet, with the user's consent.
    unprotected: bool = False  # A protected package was changed, with the user's consent.


def read_changes(folder: Path = LOCK_FOLDER) -> dict[str, Change]:
    """By normalised name. Empty in an image that nobody has changed."""
    path = folder / FILE
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']}, and this program reads format {FORMAT}")
        return {
            name: Change(entry["built"], entry["now"], tuple(entry["overrides"]), entry["unprotected"])
            for name, entry in data["packages"].items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ToolError(f"cannot read {path}: {error}", "rebuild the image") from error


def write_changes(changes: dict[str, Change], folder: Path) -> None:
    packages = {name: changes[name]._asdict() for name in sorted(changes)}
    (folder / FILE).write_text(json.dumps({"format": FORMAT, "packages": packages}, indent=2) + "\n")


def notices(changes: dict[str, Change]) -> list[str]:
    """One sentence for each override, and for each protected package that was changed."""
    lines = []
    for name, change in sorted(changes.items()):
        state = f"{name} {change.now} is installed" if change.now else f"{name} is not installed"
        if change.unprotected:
            built = f"with {change.built}" if change.built else "without it"
            lines.append(f"{state}, but it is a protected package and the image was built {built}")
        if change.overrides:
            lines.append(f"{state}, by an override: {'; '.join(change.overrides)}")
    return lines


def label(changes: dict[str, Change]) -> str:
    """The value that the image's LABEL should have. A package that is not installed has no version in it."""
    named = {name: change for name, change in changes.items() if change.overrides or change.unprotected}
    return ",".join(f"{name}=={named[name].now}".removesuffix("==") for name in sorted(named))
