"""Show the measured rows."""

from collections.abc import Sequence

from rich.table import Table

from headway.bench.dense.plans import show_plans
from headway.bench.dense.row import Row
from headway.bench.dense.workloads import BOTH, FORWARD
from headway.bench.floors import Rates, measure_rates
from headway.bench.rows import show_remarks
from headway.bench.run import OURS, Run
from headway.testing.tables import factor, figure, geometric_mean, grouped, new_table, over

TITLES = {FORWARD: "Forward", BOTH: "Forward plus backward"}
COLUMNS = ("row", "ms", "TFLOP/s", "fastest peer", "its ms", "ratio", "floor", "error", "allowed", "MB", "/ flash2")
LEGEND = (
    "ratio: the peer's time over headway's. floor: the least possible time, as a share of the time taken. "
    "error: against float64, in the tensor nearest to what the accuracy rule allows. MB: peak, beyond the inputs."
)


def show_report(rows: Sequence[Row], run: Run) -> None:
    for pass_name, title in TITLES.items():
        if chosen := [row for row in rows if row.pass_name == pass_name]:
            run.show(_table(title, chosen, measure_rates(run.device), run.show_all))
    run.say(LEGEND)
    show_remarks(rows, run, most=4)
    if run.plans:
        show_plans(rows, run)


def _table(title: str, rows: Sequence[Row], rates: Rates, show_all: bool) -> Table:
    table = new_table(title, COLUMNS, words=["fastest peer"])
    suites = grouped(rows, lambda row: row.workload.suite)
    for suite, members in suites.items():
        for row in members:
            table.add_row(*_cells(row, OURS, rates), style="red" if row.results[OURS].failure else None)
            for impl in row.results:
                if impl == row.baseline or (show_all and impl != OURS):
                    table.add_row(*_cells(row, impl, rates), style="dim")
        if len(suites) > 1 and len(members) > 1:
            table.add_row(*_means(suite, members), style="bold", end_section=True)
    table.add_row(*_means("all", rows), style="bold")
    return table


def _cells(row: Row, impl: str, rates: Rates) -> list[str]:
    result, ms, work = row.results[impl], row.ms(impl), row.work_of(impl)
    peer = row.fastest_peer if impl == OURS else None
    worst = max(result.verdicts.values(), key=lambda v: (not v.ok, v.error / v.allowed), default=None)
    missing = "n/a" if result.failure and result.failure.kind == "Unavailable" else "failed"
    return [
        row.workload.name if impl == OURS else f"  {impl}",
        f"{ms:.4f}" if ms else missing,
        figure(ms and work["flops"] / ms / 1e9, ".0f" if rates.flops > 2e13 else ".3f"),
        peer or "",
        figure(row.ms(peer), ".4f") if peer else "",
        factor(row.ratio(peer if impl == OURS else impl)),
        figure(over(work["floor_ms"], ms), ".0%"),
        figure(worst.error if worst else None, ".1e"),
        figure(worst.allowed if worst else None, ".1e"),
        figure(result.peak_bytes and result.peak_bytes / 1e6, ".1f"),
        factor(row.memory_ratio(impl)),
    ]


def _means(name: str, rows: Sequence[Row]) -> list[str]:
    ratios = [ratio for row in rows if (ratio := row.speedup)]
    cells = {
        "row": f"geometric mean, {name}",
        "fastest peer": f"{len(ratios)} of {len(rows)} rows",
        "ratio": factor(geometric_mean(ratios)),
        "/ flash2": factor(geometric_mean(row.memory_ratio(OURS) for row in rows)),
    }
    return [cells.get(column, "") for column in COLUMNS]
