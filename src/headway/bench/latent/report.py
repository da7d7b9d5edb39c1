"""The rows and the tables of the latent benchmark."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.table import Table

from headway.bench.latent.workloads import TOKEN_BYTES, Workload
from headway.bench.records import Result
from headway.bench.rows import Row as BaseRow
from headway.bench.rows import show_remarks
from headway.bench.run import OURS, Run
from headway.bench.serving import Measured
from headway.bench.timing import median
from headway.testing.tables import factor, figure, geometric_mean, grouped, microseconds, new_table, over

LEGEND = (
    "A ratio is a peer's time over ours: for bf16 the fastest peer on the bf16 cache, and for fp8 and mxfp4 the "
    "fastest on either that or the fp8 one. A floor is the time of a kernel that only reads the cache."
)
_FACED = {"bf16": "bf16 peer", "fp8": "any peer"}


class Row(BaseRow[Workload]):
    """One workload in one layout and format, with the peers that it faces. They are recorded with their own cache."""

    @property
    def place(self) -> str:
        return self.workload.name

    def records(self) -> Iterator[tuple[Result, Mapping[str, Any]]]:
        for key, result in self.results.items():
            if result.tags.items() <= self.setting.items():
                yield result, self.work if key == OURS else {"fastest_peer": key == self.fastest_peer}


def rows_of(workload: Workload, measured: Measured, run: Run) -> list[Row]:
    """Our bf16 cache faces the peers' bf16, and a quantised one their fp8 as well. No peer is given the packed cache,
    so there we face their best times on any pages."""
    rows = []
    for ours in (entry for entry in measured.results if entry.impl == OURS):
        results = {OURS: measured.results[ours]} | {
            f"{impl}, {layout}": result
            for (impl, layout, format), result in measured.results.items()
            if impl != OURS and ours.layout in (layout, "packed") and (format == "bf16" or ours.format != "bf16")
        }
        setting = {"layout": ours.layout, "device": run.device.type, "seed": run.seed, "format": ours.format}
        work = {"floor_ms": measured.floors.get(ours.format), "quantisation_error": measured.errors.get(ours)}
        rows.append(Row(workload, results[OURS].pass_name, results, workload.record() | setting, work))
    return rows


def _by(rows: Sequence[Row], field: str) -> dict[str, list[Row]]:
    return grouped(rows, lambda row: row.setting[field])


def summary(rows: Sequence[Row]) -> str:
    def time(row: Row) -> str:
        return f"{row.setting['format']} {microseconds(row.ms())} us ({factor(row.speedup)})"

    layouts = _by(rows, "layout").items()
    return "; ".join(f"{layout}: {', '.join(time(row) for row in own if row.ms())}" for layout, own in layouts)


def _cells(rows: Sequence[Row], mean: bool = False) -> list[str]:
    """Of one workload in one layout, or the `mean` of several."""
    faced, ours = [], []
    for format, own in _by(rows, "format").items():
        figures = [(row.ms(row.fastest_peer), row.ms(), row.work["floor_ms"], row.speedup) for row in own]
        theirs, time, floor, speedup = map(geometric_mean, zip(*figures, strict=True)) if mean else figures[0]
        if format in _FACED:
            peer = None if mean else own[0].fastest_peer
            faced += [own[0].results[peer].impl if peer else "", microseconds(theirs)]
        rate = "" if mean else figure(over(TOKEN_BYTES[format] * own[0].setting["tokens"] / 1e6, time), ".0f")
        ours += [microseconds(time), microseconds(floor), rate, factor(speedup)]
    return faced + ours


def _times(layout: str, rows: Sequence[Row]) -> Table:
    columns = [column for format in TOKEN_BYTES for column in (format, "floor", "GB/s", "ratio")]
    faced = [column for title in _FACED.values() for column in (title, "its µs")]
    title = f"Latent decoding, {layout} (microseconds)"
    table = new_table(title, ["row", *faced, *columns], words=list(_FACED.values()))
    for name, own in _by(rows, "name").items():
        table.add_row(name, *_cells(own))
    if scored := [row for row in rows if row.workload.scored]:
        table.add_section()
        table.add_row(f"geometric mean of {len(_by(scored, 'name'))}", *_cells(scored, mean=True))
    return table


def _peers(rows: Sequence[Row]) -> Table:
    times: dict[str, dict[str, float | None]] = {}
    for row in _by(rows, "format")["fp8"]:  # which faces every peer
        for peer in row.results.values():
            if peer.impl != OURS and peer.tags["layout"] == row.setting["layout"]:
                times.setdefault(f"{row.workload.name}, {peer.tags['layout']}", {})[peer.impl] = median(peer.timing)
    names = list(dict.fromkeys(name for each in times.values() for name in each))
    table = new_table("Each peer (microseconds)", ["row", *names])
    for label, each in times.items():
        table.add_row(label, *(microseconds(each.get(name)) for name in names))
    return table


def _errors(rows: Sequence[Row]) -> Table:
    table = new_table("Relative error against float64 on the unquantised cache", ["row", *TOKEN_BYTES])
    for name, own in _by(rows, "name").items():
        errors = [[row.work["quantisation_error"] for row in each] for each in _by(own, "format").values()]
        table.add_row(name, *(figure(max(filter(None, each), default=None), ".2%") for each in errors))
    return table


def show_report(rows: Sequence[Row], run: Run) -> None:
    for layout, own in _by(rows, "layout").items():
        run.show(_times(layout, own))
    run.show(_errors(rows))
    if run.show_all:
        run.show(_peers(rows))
    run.say(LEGEND)
    show_remarks(rows, run)
