"""The doctor's result, as JSON and as a table. The host command shows the same forms."""

import json
from collections import Counter
from dataclasses import dataclass

from vllm_tools.spec.findings import Finding, counted

FORMAT = 1
COULD_NOT_CHECK = 2
VERDICTS = {0: "is healthy", 1: "is not healthy", COULD_NOT_CHECK: "could not be checked in time"}


@dataclass(frozen=True)
class Report:
    vllm: str
    device: str
    seconds: float
    findings: list[Finding]

    @property
    def exit_code(self) -> int:
        statuses = {finding.status for finding in self.findings}
        if "fault" in statuses:
            return 1
        return COULD_NOT_CHECK if "unknown" in statuses else 0

    @classmethod
    def from_json(cls, text: str) -> "Report":
        data = json.loads(text)
        findings = [Finding(**finding) for finding in data["findings"]]
        return cls(data["vllm"], data["device"], data["seconds"], findings)

    def to_json(self) -> str:
        fields = vars(self) | {"findings": [finding._asdict() for finding in self.findings]}
        return json.dumps({"format": FORMAT, "healthy": self.exit_code == 0, **fields}, indent=2)

    def to_table(self) -> str:
        width = max(len(finding.check) for finding in self.findings) + 2
        rows = [("STATUS", "CHECK", "RESULT")]
        for finding in self.findings:
            rows.append((finding.status, finding.check, finding.summary))
            rows += [("", "", f"  {detail}") for detail in finding.details]
            if finding.fix:
                rows.append(("", "", f"fix: {finding.fix}"))
        count = Counter(finding.status for finding in self.findings)
        unknown = f"{count['unknown']} unknown, " if count["unknown"] else ""
        totals = (
            f"vLLM {self.vllm} ({self.device}) {VERDICTS[self.exit_code]}: "
            f"{counted(count['fault'], 'fault')}, {counted(count['warning'], 'warning')}, "
            f"{count['ok']} ok, {count['skipped']} skipped, {unknown}in {self.seconds:.0f} s"
        )
        return "\n".join(
            [*(f"{status:<9}{check:<{width}}{text}" for status, check, text in rows), "", totals]
        )
