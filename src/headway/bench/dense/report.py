"""Show the measured rows."""

from collections.abc import Sequence

from rich.table import Table

from headway.bench.dense.row import Row
from headway.bench.dense.workloads import BOTH, FORWARD
from headway.bench.floors import Rates
from headway.bench.run import OURS, Run
from headway.bench.tables import figure, geometric_mean, new_table

TITLES = {FORWARD: "Forward", BOTH: "Forward plus backward"}
COLUMNS = ("row", "ms", "TFLOP/s", "fastest peer", "its ms", "ratio", "floor", "error", "allowed", "MB", "/ flash2")
LEGEND = (
    "ratio: the peer's time over headway's. floor: the least possible time, as a share of the time taken. "
    "error: against float64, in the tensor nearest to what the accuracy rule allows. MB: peak, beyond the inputs."
)


def show_report(rows: Sequence[Row], rates: Rates, run: Run) -> None:
    for pass_name, title in TITLES.items():
        if chosen := [row for row in rows if row.pass_name == pass_name]:
            run.show(_table(title, chosen, rates, run.show_all))
    run.say(LEGEND)
    for line in _remarks(rows):
        run.say(line)


def summary(row: Row) -> str:
    """For the progress line, so that a run that is killed has shown its figures."""
    if failure := row.results[OURS].failure:
        return f"{row.pass_name} FAILED ({failure})"
    versus = "".join(f", {figure(row.ratio(impl), '.2f')}x {impl}" for impl in (row.fastest_peer, row.baseline) if impl)
    return f"{row.pass_name} {figure(row.ms(OURS), '.4f')} ms{versus}"


def _table(title: str, rows: Sequence[Row], rates: Rates, show_all: bool) -> Table:
    table = new_table(title, COLUMNS, words=["fastest peer"])
    suites: dict[str, list[Row]] = {}
    for row in rows:
        suites.setdefault(row.workload.suite, []).append(row)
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
    result, ms = row.results[impl], row.ms(impl)
    flops, bytes = row.workload.flops(row.pass_name), row.workload.bytes(row.pass_name)
    peer = row.fastest_peer if impl == OURS else None
    worst = max(result.verdicts.values(), key=lambda v: (not v.ok, v.error / v.allowed), default=None)
    missing = "n/a" if result.failure and result.failure.kind == "Unavailable" else "failed"
    return [
        row.workload.name if impl == OURS else f"  {impl}",
        f"{ms:.4f}" if ms else missing,
        figure(ms and flops / ms / 1e9, ".0f" if rates.flops > 2e13 else ".3f"),
        peer or "",
        figure(row.ms(peer), ".4f") if peer else "",
        figure(row.ratio(peer if impl == OURS else impl), ".2f", "x"),
        figure(ms and rates.floor_ms(flops, bytes) / ms, ".0%"),
        figure(worst.error if worst else None, ".1e"),
        figure(worst.allowed if worst else None, ".1e"),
        figure(result.peak_bytes and result.peak_bytes / 1e6, ".1f"),
        figure(row.memory_ratio(impl), ".2f", "x"),
    ]


def _means(name: str, rows: Sequence[Row]) -> list[str]:
    ratios = [ratio for row in rows if (ratio := row.ratio(row.fastest_peer))]
    cells = {
        "row": f"geometric mean, {name}",
        "fastest peer": f"{len(ratios)} of {len(rows)} rows",
        "ratio": figure(geometric_mean(ratios), ".2f", "x"),
        "/ flash2": figure(geometric_mean(row.memory_ratio(OURS) for row in rows), ".2f", "x"),
    }
    return [cells.get(column, "") for column in COLUMNS]


def _remarks(rows: Sequence[Row]) -> list[str]:
    """Each failure and note once, with where it applies."""
    places: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for impl, result in row.results.items():
            unsteady = "times vary by more than a tenth" if result.timing and result.timing.odd else None
            for remark in (result.failure, result.note, unsteady if impl in (OURS, row.fastest_peer) else None):
                if remark:
                    places.setdefault((impl, str(remark)), []).append(f"{row.workload.name} {row.pass_name}")
    lines = []
    for (impl, text), where in places.items():
        listed = ", ".join(where[:4]) + (f" and {len(where) - 4} more" if len(where) > 4 else "")
        lines.append(f"{impl} ({'every row' if len(where) == len(rows) else listed}): {text}")
    return lines
