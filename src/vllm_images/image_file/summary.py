"""What `lock` has changed in an image file's lock: as lines, and as Markdown for a pull request."""

from collections import defaultdict
from collections.abc import Callable

from packaging.version import Version

from vllm_images.credentials import redact
from vllm_images.diff.forms import markdown_page
from vllm_images.image_file.stock import Locked, installed, joined
from vllm_images.lock.give_way import FOR_TESTS
from vllm_images.lock.model import Pins, public
from vllm_tools.spec.requirements import Pin

_IMAGE, _TESTS = "Packages", "Tests and development"


def _sections(lock: Locked) -> dict[str, Pins]:
    local = lock.record.get("local", {})
    own = {name: Pin(name, each.version, {each.sha256} - {""}) for name, each in local.items()}
    tools = {f"Building {name[6:]}": pins for name, pins in lock.files.items() if name.startswith("build/")}
    image = {"vllm": Pin("vllm", lock.release)} | installed(lock.files) | own
    return {_IMAGE: image, _TESTS: joined(lock.files, FOR_TESTS), **tools}


def _remark(
    section: str, old: Pin | None, new: Pin | None, why_older: Callable[[str, str], str]
) -> str | None:
    """None if nothing has changed."""
    if not (old and new):
        return "new" if new else "removed"
    if old.version == new.version:
        return "another file" if old.hashes and set(old.hashes).isdisjoint(new.hashes) else None
    if not (old.version and new.version) or Version(public(new.version)) >= Version(public(old.version)):
        return ""
    if section == _IMAGE:
        return redact(f"older, because {why_older(new.name, new.version)}")
    return f"older, because {'the stock lock has' if section == _TESTS else 'the build needs'} this version"


class Summary:
    """Each row and each note has the variants that it holds for."""

    def __init__(self) -> None:
        self._rows: dict[str, dict[tuple[str, str, str, str], list[str]]] = defaultdict(dict)
        self._notes: dict[str, list[str]] = {}

    def note(self, variant: str, line: str) -> None:
        self._notes.setdefault(redact(line), []).append(variant)

    def compare(self, variant: str, old: Locked, new: Locked, why_older: Callable[[str, str], str]) -> None:
        """`why_older` explains a package of the image."""
        before, after = _sections(old), _sections(new)
        for section in before | after:
            had, has = before.get(section, {}), after.get(section, {})
            for name in sorted(had.keys() | has.keys(), key=lambda name: (name != "vllm", name)):
                if (remark := _remark(section, had.get(name), has.get(name), why_older)) is not None:
                    a, b = (pins[name].version or "source" if name in pins else "none" for pins in (had, has))
                    self._rows[section].setdefault((name, a, b, remark), []).append(variant)

    def _points(self) -> list[str]:
        return [f"{line} ({', '.join(variants)})" for line, variants in self._notes.items()]

    def lines(self) -> list[str]:
        lines = []
        for section, rows in self._rows.items():
            lines.append(f"{section}:")
            for (name, old, new, remark), variants in rows.items():
                lines.append(f"  {name}: {old} -> {new}{remark and ', ' + remark} ({', '.join(variants)})")
        return lines + self._points()

    def markdown(self, title: str) -> str:
        tables = {
            section: [[*row, ", ".join(variants)] for row, variants in rows.items()]
            for section, rows in self._rows.items()
        }
        points = self._points() + ([] if tables else ["No package has changed."])
        return markdown_page(title, points, tables, "Note", "Variants")
