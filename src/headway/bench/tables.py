"""How every benchmark's table looks."""

import statistics
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def new_table(title: str, columns: Sequence[str], words: Sequence[str] = ()) -> Table:
    """Figures align right. The first column and those in `words` align left."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for i, column in enumerate(columns):
        table.add_column(column, justify="left" if i == 0 or column in words else "right", no_wrap=True)
    return table


def show_whole(console: Console, table: Table) -> None:
    """At its full width, whatever the terminal's: a figure that is cut short misleads."""
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    before, console.width = console.width, max(console.width, table.width)
    console.print(table)
    console.width = before


def figure(value: float | None, spec: str, unit: str = "") -> str:
    return "-" if value is None else format(value, spec) + unit


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    """Of the ratios that there are."""
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None
