"""The result of one check, for the terminal and as JUnit XML."""

from dataclasses import dataclass
from xml.etree import ElementTree

from vllm_images.credentials import redact
from vllm_images.ui import printable

_ELEMENTS = {"failed": "failure", "error": "error", "skipped": "skipped", "passed": "system-out"}


def _safe(text: str) -> str:
    """XML has no way to hold the control characters of a server's log."""
    return "\n".join(printable(line.expandtabs()) for line in redact(text).splitlines())


@dataclass(frozen=True)
class Result:
    group: str
    name: str
    status: str
    summary: str
    details: str = ""
    seconds: float = 0.0

    def lines(self) -> str:
        details = self.details.splitlines()[-40:] if self.status in ("failed", "error") else []
        head = f"{self.status:<9}{self.group}: {self.name}: {self.summary}"
        return _safe("\n".join([head, *(f"{'':<11}{line}" for line in details)]))


def junit(image: str, results: list[Result]) -> bytes:
    statuses = [result.status for result in results]
    counts = {"failures": "failed", "errors": "error", "skipped": "skipped"}
    totals = {key: str(statuses.count(status)) for key, status in counts.items()}
    totals |= {"tests": str(len(results)), "time": f"{sum(result.seconds for result in results):.1f}"}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", totals, name=image)
    for each in results:
        case = ElementTree.SubElement(
            suite, "testcase", classname=each.group, name=each.name, time=f"{each.seconds:.1f}"
        )
        message = {} if each.status == "passed" else {"message": _safe(each.summary)}
        outcome = ElementTree.SubElement(case, _ELEMENTS[each.status], message)
        outcome.text = _safe(f"{each.summary}\n{each.details}")
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
