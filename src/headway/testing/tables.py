"""How the commands' tables look."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

K = TypeVar("K")
T = TypeVar("T")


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


def grouped(values: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """In the order in which they come."""
    groups: dict[K, list[T]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return groups


def over(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def factor(ratio: float | None) -> str:
    return figure(ratio, ".2f", "x")


def microseconds(ms: float | None) -> str:
    return figure(ms and 1e3 * ms, ".1f")


def listed(names: Sequence[str], separator: str, most: int | None) -> str:
    rest = len(names) - len(names[:most])
    return separator.join(names[:most]) + f" and {rest} more" * (rest > 0)
