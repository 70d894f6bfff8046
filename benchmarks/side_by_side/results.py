"""What was measured, the file that keeps it, and the table that shows it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median


@dataclass
class Figure:
    name: str
    unit: str
    target: float | None = None
    """For the ratio of our median to the baseline's."""
    limit: float | None = None
    """For our median itself."""
    more_is_better: bool = False
    ours: list[float] = field(default_factory=list)
    baseline: list[float] = field(default_factory=list)

    def add(self, side: str, *values: float) -> None:
        {"ours": self.ours, "baseline": self.baseline}[side].extend(values)

    @property
    def ratio(self) -> float | None:
        return median(self.ours) / median(self.baseline) if self.baseline else None

    @property
    def verdict(self) -> str:
        value, bound, unit = (
            (self.ratio, self.target, "x")
            if self.target
            else (median(self.ours), self.limit, f" {self.unit}")
        )
        if value is None or bound is None:
            return ""
        met = value >= bound if self.more_is_better else value <= bound
        return (
            f"at {'least' if self.more_is_better else 'most'} {bound:g}{unit}{'' if met else ': **missed**'}"
        )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(samples: list[float], unit: str) -> str:
    if not samples:
        return ""
    low, high = _number(min(samples)), _number(max(samples))
    return f"{_number(median(samples))} {unit}".strip() + (f" ({low} to {high})" if low != high else "")


def table(figures: list[Figure]) -> str:
    rows = [["What", "Ours", "Baseline", "Ratio", "Target"], ["---", "--:", "--:", "--:", "---"]]
    for each in figures:
        ratio = f"{each.ratio:.{3 if each.ratio < 0.1 else 2}f}x" if each.ratio else ""
        rows.append(
            [each.name, _cell(each.ours, each.unit), _cell(each.baseline, each.unit), ratio, each.verdict]
        )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def keep(path: Path, part: str, figures: list[Figure]) -> list[Figure]:
    """Replace one part's figures in the file, and return those of all parts."""
    parts = json.loads(path.read_text()) if path.exists() else {}
    parts[part] = [asdict(figure) for figure in figures]
    path.write_text(json.dumps(parts, indent=1) + "\n")
    return [Figure(**fields) for figures in parts.values() for fields in figures]
