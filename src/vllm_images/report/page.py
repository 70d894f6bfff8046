"""The report as one HTML page with no script and no outside file.

The page is built as an element tree, so whatever comes from the image can only ever be text.
"""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.filesize import decimal

from vllm_images.report.inventory import KINDS, Inventory, Item
from vllm_images.report.treemap import Box, layout

CANVAS = Box(0, 0, 1200, 560)
SMALLEST_SHARE = 0.0005  # smaller items share one box
CHARACTER_WIDTH = 7.3  # of the 12 px monospace labels
STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1200px; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 }
h1, p, td { overflow-wrap: anywhere }
.python { --colour: #2b6cb0 } .debian { --colour: #b83a5e } .loose { --colour: #66707c }
nav a { color: inherit; margin-right: 1.5rem; display: inline-block }
nav a::before { content: "\\25a0\\a0"; color: var(--colour); display: inline-block }
svg { width: 100%; margin-top: .6rem }
rect { fill: var(--colour); stroke: Canvas }
g:hover rect { opacity: .8 }
text { fill: white; font: 12px monospace }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .2rem .6rem; border-bottom: 1px solid #8884 }
tr > :first-child { text-align: right; white-space: nowrap; width: 5.5rem }
td:nth-child(2) { width: 7rem }
td:nth-child(3), td:nth-child(4) { min-width: min(14rem, 20vw) }
.bar { height: .7rem; margin-top: .35rem; background: var(--colour, #2f855a) }
"""


def render(inventory: Inventory) -> str:
    html = Element("html", lang="en")
    head = _add(html, "head")
    _add(head, "meta", charset="utf-8")
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": policy})
    _add(head, "title", f"Inside {inventory.image}")
    _add(head, "style", STYLE)

    body = _add(html, "body")
    _add(body, "h1", f"Inside {inventory.image}")
    totals = f"{decimal(inventory.file_bytes)} of files, {decimal(inventory.layer_bytes)} in layers, unpacked"
    _add(body, "p", f"{totals}. Image {inventory.details['Id'].removeprefix('sha256:')[:12]}.")
    for gap in inventory.gaps:
        _add(body, "p", gap)
    groups = {kind: items for kind in KINDS if (items := inventory.of_kind(kind))}
    legend = _add(body, "nav")
    for kind, items in groups.items():
        _add(legend, "a", f"{KINDS[kind]}: {decimal(_total(items))}", href=f"#{kind}", class_=kind)
    _treemap(body, [items for items in groups.values() if _total(items)])

    layers = [(layer.size, [layer.command]) for layer in inventory.layers]
    _table(body, "layers", "Layers, oldest first", ["Made by"], layers)
    for kind, items in groups.items():
        if kind == "loose":
            _table(body, kind, KINDS[kind], ["Folder"], [(item.size, [item.name]) for item in items])
        else:
            rows = [(item.size, [item.name, item.version, ", ".join(item.licences)]) for item in items]
            _table(body, kind, f"{KINDS[kind]} ({len(items)})", ["Name", "Version", "Licences"], rows)
    return f"<!doctype html>\n{tostring(html, encoding='unicode', method='html')}\n"


def _treemap(parent: Element, groups: list[list[Item]]) -> None:
    view = f"0 0 {CANVAS.width} {CANVAS.height}"
    svg = _add(parent, "svg", viewBox=view, role="img", aria_label="Treemap of size by package")
    groups = sorted(groups, key=_total, reverse=True)
    totals = [_total(items) for items in groups]
    smallest = sum(totals) * SMALLEST_SHARE
    for items, space in zip(groups, layout(totals, CANVAS), strict=True):
        shown = [item for item in items if item.size >= smallest]
        if _total(rest := items[len(shown) :]):
            shown.append(Item(rest[0].kind, f"({len(rest)} more)", _total(rest)))
        shown.sort(key=lambda item: -item.size)
        for item, box in zip(shown, layout([item.size for item in shown], space), strict=True):
            _tile(svg, item, box)


def _tile(svg: Element, item: Item, box: Box) -> None:
    tile = _add(svg, "g", class_=item.kind)
    _add(tile, "title", f"{item.name} {item.version}".strip() + f": {decimal(item.size)}")
    _add(tile, "rect", **{side: f"{value:.1f}" for side, value in box._asdict().items()})
    room = int((box.width - 8) / CHARACTER_WIDTH)
    name = item.name if len(item.name) <= room else item.name[: room - 1] + "…"
    for baseline, label in ((16, name), (31, decimal(item.size))):
        if room >= max(5, len(label)) and box.height >= baseline + 5:
            _add(tile, "text", label, x=f"{box.x + 4:.1f}", y=f"{box.y + baseline:.1f}")


def _table(
    parent: Element, key: str, title: str, columns: list[str], rows: list[tuple[int, list[str]]]
) -> None:
    _add(parent, "h2", title, id=key)
    table = _add(parent, "table", class_=key)
    heading = _add(table, "tr")
    for column in ("Size", "", *columns):
        _add(heading, "th", column)
    largest = max((size for size, _ in rows), default=0) or 1
    for size, cells in rows:
        row = _add(table, "tr")
        _add(row, "td", decimal(size))
        _add(_add(row, "td"), "div", class_="bar", style=f"width: {size / largest:.1%}")
        for cell in cells:
            _add(row, "td", cell)


def _add(parent: Element, tag: str, text: str = "", /, **attributes: str) -> Element:
    child = SubElement(parent, tag, {key.rstrip("_").replace("_", "-"): v for key, v in attributes.items()})
    child.text = text
    return child


def _total(items: Sequence[Item]) -> int:
    return sum(item.size for item in items)
