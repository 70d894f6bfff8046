"""The findings of `vllm-images test`, for the terminal and as JUnit XML."""

from collections import Counter
from typing import NamedTuple
from xml.etree import ElementTree

from vllm_images.credentials import redact
from vllm_images.ui import printable
from vllm_tools.spec.findings import Finding

_OUTCOMES = {"ok": "passed", "warning": "passed", "fault": "failed", "skipped": "skipped", "unknown": "error"}
_ELEMENTS = {"passed": "system-out", "failed": "failure", "skipped": "skipped", "error": "error"}


class Failed(AssertionError):
    """The image did not pass a check."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.fix = fix


class Refused(Failed):
    """The server says that it does not take such a request."""


class Skipped(Exception):
    """A check does not apply to the model."""


def _safe(text: str) -> str:
    """XML has no way to hold the control characters of a server's log."""
    return "\n".join(printable(line.expandtabs()) for line in redact(text).splitlines())


class Case(NamedTuple):
    group: str
    finding: Finding
    seconds: float = 0.0

    @property
    def outcome(self) -> str:
        return _OUTCOMES[self.finding.status]

    @property
    def notes(self) -> str:
        return "\n".join([*self.finding.details, self.finding.fix]).strip()

    def lines(self) -> str:
        notes = self.notes.splitlines()[-40:] if self.outcome in ("failed", "error") else []
        head = f"{self.outcome:<9}{self.group}: {self.finding.check}: {self.finding.summary}"
        return _safe("\n".join([head, *(f"{'':<11}{line}" for line in notes)]))


def totals(cases: list[Case]) -> dict[str, int]:
    counts = Counter(case.outcome for case in cases)
    return {outcome: counts[outcome] for outcome in _ELEMENTS}


def junit(image: str, cases: list[Case]) -> bytes:
    keys = {"failures": "failed", "errors": "error", "skipped": "skipped"}
    counts = {key: str(totals(cases)[outcome]) for key, outcome in keys.items()}
    counts |= {"tests": str(len(cases)), "time": f"{sum(case.seconds for case in cases):.1f}"}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=image)
    for case in cases:
        names = {"classname": case.group, "name": case.finding.check, "time": f"{case.seconds:.1f}"}
        message = {} if case.outcome == "passed" else {"message": _safe(case.finding.summary)}
        outcome = ElementTree.SubElement(
            ElementTree.SubElement(suite, "testcase", names), _ELEMENTS[case.outcome], message
        )
        outcome.text = _safe(f"{case.finding.summary}\n{case.notes}")
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
