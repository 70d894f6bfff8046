"""A difference as a table, as JSON, and as Markdown for a pull request."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict

from rich.filesize import decimal

from vllm_images.diff.compare import Difference
from vllm_images.ui import printable
from vllm_tools.spec.findings import capped

FORMAT = 1
LARGE_BYTES = 100_000_000
TITLES = {
    "python": "Python packages",
    "debian": "Debian packages",
    "patches": "Patches",
    "models": "Model and adapters",
    "labels": "Labels",
    "variables": "Variables",
    "settings": "Settings",
}


def _large_layers(difference: Difference) -> Iterator[str]:
    for layer in (layer for layer in difference.pulled if layer.size >= LARGE_BYTES):
        if causes := difference.causes(layer):
            why = f"changed by {', '.join(capped(causes, 5))}"
        else:
            why = "its packages are not known" if causes is None else "rebuilt with the same Python packages"
        yield f"{decimal(layer.size)} for {layer.command[:60]}: {why}."


def _summary(difference: Difference) -> list[str]:
    old, new = difference.old, difference.new
    if not difference.differs:
        return ["The images do not differ.", *difference.gaps]
    return [
        *([] if any(difference.changes.values()) else ["Only the files in their layers differ."]),
        f"Size: {decimal(old.size, precision=2)} -> {decimal(new.size, precision=2)}.",
        f"A node with the old image pulls {len(difference.pulled)} of {len(new.stack)} layers: "
        f"{decimal(difference.pull_bytes)} before compression.",
        *_large_layers(difference),
        *difference.gaps,
    ]


def _rows(difference: Difference) -> dict[str, list[list[str]]]:
    return {
        TITLES[section]: [
            ["-" if cell is None else printable(cell) or '""' for cell in (each.name, each.old, each.new)]
            for each in changes
        ]
        for section, changes in difference.changes.items()
        if changes
    }


def table(difference: Difference) -> str:
    lines = [f"{difference.old.image} -> {difference.new.image}", ""]
    for title, rows in _rows(difference).items():
        rows = [[title.upper(), "OLD", "NEW"], *rows]
        names, olds = (min(max(len(row[column]) for row in rows), 48) for column in (0, 1))
        lines += [*(f"{name:<{names}}  {old:<{olds}}  {new}" for name, old, new in rows), ""]
    return "\n".join([*lines, *_summary(difference)])


def _escaped(text: str) -> str:
    """An image's text must not become markup, a link or a mention."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text).replace("@", "@&#8203;")


def markdown_page(title: str, points: list[str], tables: dict[str, list[list[str]]], *more: str) -> str:
    """Each table has a name, an old and a new value in a row, and then the columns in `more`."""
    lines = [f"### {_escaped(title)}", "", *(f"- {_escaped(point.replace('->', '→'))}" for point in points)]
    for heading, rows in tables.items():
        columns = [heading, "Old", "New", *more]
        lines += ["", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        lines += [f"| {' | '.join(map(_escaped, row))} |" for row in rows]
    return "\n".join(lines)


def markdown(difference: Difference) -> str:
    title = f"{difference.old.image} → {difference.new.image}"
    return markdown_page(title, _summary(difference), _rows(difference))


def as_json(difference: Difference) -> str:
    sides = {"old": difference.old, "new": difference.new}
    data = {
        "format": FORMAT,
        "differs": difference.differs,
        **{
            key: {"image": side.image, "bytes": side.size, "layers": len(side.stack)}
            for key, side in sides.items()
        },
        "shared_layers": difference.shared_layers,
        "pull_bytes": difference.pull_bytes,
        "pulled": [
            {"command": layer.command, "bytes": layer.size, "packages": difference.causes(layer)}
            for layer in difference.pulled
            if layer.size
        ],
        **{section: list(map(asdict, changes)) for section, changes in difference.changes.items()},
        "gaps": difference.gaps,
    }
    return json.dumps(data, indent=2)
