"""The report as tables in a terminal."""

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from vllm_images.report.inventory import KINDS, Inventory

ROWS = {"python": 15, "debian": 10, "loose": 5}


def show(inventory: Inventory) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    layers = [(layer.size, layer.command) for layer in inventory.layers]
    _print_table(console, f"Layers of {inventory.image}, oldest first", layers, inventory.layer_bytes)
    for kind, title in KINDS.items():
        items = inventory.of_kind(kind)
        rows = [(item.size, f"{item.name} {item.version}") for item in items[: ROWS[kind]]]
        if rest := items[ROWS[kind] :]:
            rows.append((sum(item.size for item in rest), f"({len(rest)} more)"))
        if rows:
            _print_table(console, title, rows, inventory.file_bytes)


def _print_table(console: Console, title: str, rows: list[tuple[int, str]], whole: int) -> None:
    console.print(f"{title}: {decimal(sum(size for size, _ in rows))}", style="bold")
    table = Table(
        Column(justify="right", width=9),
        Column(justify="right", width=4),
        Column(no_wrap=True, ratio=1),
        box=None,
        show_header=False,
        expand=True,
    )
    for size, label in rows:
        table.add_row(decimal(size), f"{size / (whole or 1):.0%}", label)
    console.print(table, "")
