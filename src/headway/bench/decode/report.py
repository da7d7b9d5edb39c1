"""The rows and the tables of the paged benchmark."""

from collections.abc import Sequence

from headway.bench.decode.workloads import Workload
from headway.bench.rows import Row, show_remarks
from headway.bench.run import OURS, Run
from headway.bench.serving import Measured
from headway.testing.tables import factor, figure, geometric_mean, microseconds, new_table, over

# Each suite's title, and the rows that make up its mean.
SUITES = {"decode": ("Paged decoding", "the grid"), "serving": ("Serving", "the mixed batches")}
COLUMNS = ("row", "µs", "GB/s", "fastest peer", "its µs", "ratio", "floor µs", "/ floor")
LEGEND = "ratio: the peer's time over headway's. floor: the time of a kernel that only reads the keys and values seen."


def row_of(workload: Workload, measured: Measured, run: Run) -> Row[Workload]:
    setting = workload.record() | {"device": run.device.type, "seed": run.seed}
    work = {"flops": workload.flops, "bytes": workload.bytes, "floor_ms": measured.floors.get("")}
    return Row(workload, "fwd", {entry.impl: result for entry, result in measured.results.items()}, setting, work)


def _over_floor(row: Row[Workload]) -> float | None:
    return over(row.ms(), row.work["floor_ms"])


def _cells(row: Row[Workload]) -> list[str]:
    return [
        row.workload.name,
        microseconds(row.ms()) if row.ms() else "failed",
        figure(over(row.workload.bytes / 1e6, row.ms()), ".0f"),
        row.fastest_peer or "",
        microseconds(row.ms(row.fastest_peer)),
        factor(row.speedup),
        microseconds(row.work["floor_ms"]),
        factor(_over_floor(row)),
    ]


def _show_table(title: str, scope: str, rows: Sequence[Row[Workload]], run: Run) -> None:
    table = new_table(title, COLUMNS, words=["fastest peer"])
    for row in rows:
        table.add_row(*_cells(row), style="red" if row.results[OURS].failure else None)
        for peer in filter(row.competes, row.results) if run.show_all else ():
            table.add_row(f"  {peer}", "", "", "", microseconds(row.ms(peer)), factor(row.ratio(peer)), style="dim")
    if scored := [row for row in rows if row.workload.scored]:
        ratios = [row.speedup for row in scored if row.speedup]
        means = [factor(geometric_mean(each)) for each in (ratios, map(_over_floor, scored))]
        table.add_section()
        counted = f"{len(ratios)} of {len(scored)} rows"
        table.add_row(f"geometric mean of {scope}", "", "", counted, "", means[0], "", means[1], style="bold")
    run.show(table)


def show_report(rows: Sequence[Row[Workload]], run: Run) -> None:
    for suite, words in SUITES.items():
        if own := [row for row in rows if row.workload.suite == suite]:
            _show_table(*words, own, run)
    run.say(LEGEND)
    show_remarks(rows, run)
