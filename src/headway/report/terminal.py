"""Print the tables."""

from collections.abc import Iterable

from rich.console import Console

from headway.report.sections import WORDS, Section
from headway.testing.tables import new_table, show_whole

_STYLES = {"failed": "red", "minor": "dim", "total": "bold"}


def show(sections: Iterable[Section], legend: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(legend, soft_wrap=True)
    for section in sections:
        console.print(f"\n{section.title}", style="bold", soft_wrap=True)
        if section.lines:
            table = new_table("", section.columns, WORDS)
            for line in section.lines:
                table.add_row(*line.cells, style=_STYLES.get(line.kind))
            show_whole(console, table)
        for remark in section.remarks:
            console.print(remark, soft_wrap=True)
