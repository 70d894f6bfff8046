"""The main ratios, as bars in an SVG."""

from html import escape

from side_by_side.results import Figure

LABELS, BARS, ROW, TOP = 300, 380, 30, 34


def draw(figures: list[Figure]) -> str:
    bars = [(figure, figure.ratio) for figure in figures if figure.ratio and figure.target]
    scale = BARS / max([1.0, *(ratio for _, ratio in bars)])
    bottom = TOP + ROW * len(bars)
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABELS + scale:.0f}" y="{TOP - 12}" text-anchor="middle">baseline</text>',
    ]
    for number, (figure, ratio) in enumerate(bars):
        y = TOP + ROW * number
        colour = "#d98c1f" if figure.more_is_better else "#2b6cb0"
        shapes += [
            f'<text x="{LABELS - 10}" y="{y + 15}" text-anchor="end">{escape(figure.name)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{scale:.0f}" height="20" fill="#e2e8f0"/>',
            f'<rect x="{LABELS}" y="{y}" width="{ratio * scale:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{LABELS + BARS + 10}" y="{y + 15}">{ratio:.2f}x</text>',
        ]
    legend = "Blue: shorter is better. Orange: longer is better."
    shapes.append(
        f'<text x="{LABELS + BARS}" y="{bottom + 14}" text-anchor="end" fill="#555">{legend}</text>'
    )
    size = f'width="{LABELS + BARS + 60}" height="{bottom + 26}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *shapes, "</svg>\n"])
