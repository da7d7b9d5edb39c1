"""The table of the paged benchmark."""

from collections.abc import Sequence

from headway.bench.decode.measure import Row
from headway.bench.latent.measure import ms
from headway.bench.records import Result
from headway.bench.run import Run
from headway.bench.tables import figure, geometric_mean, new_table

COLUMNS = ("row", "µs", "GB/s", "fastest peer", "its µs", "ratio", "floor µs", "/ floor")
LEGEND = "ratio: the peer's time over headway's. floor: the time of a kernel that only reads the keys and values seen."


def _us(result: Result | None) -> str:
    time = ms(result)
    return figure(time and 1e3 * time, ".1f")


def summary(row: Row) -> str:
    """For the progress line, so that a run that is killed has shown its figures."""
    if row.ours.failure:
        return f"{row.workload.name}: FAILED ({row.ours.failure})"
    peer = row.fastest_peer
    versus = f", {figure(row.over_ours(ms(peer)), '.2f')}x {peer.impl}" if peer else ""
    return f"{row.workload.name}: {_us(row.ours)} µs{versus}"


def _over_floor(row: Row) -> float | None:
    share = row.over_ours(row.floor_ms)
    return share and 1 / share


def _cells(row: Row) -> list[str]:
    time, peer = ms(row.ours), row.fastest_peer
    return [
        row.workload.name,
        _us(row.ours) if time else "failed",
        figure(time and row.workload.bytes / time / 1e6, ".0f"),
        peer.impl if peer else "",
        _us(peer),
        figure(row.over_ours(ms(peer)), ".2f", "x"),
        figure(row.floor_ms and 1e3 * row.floor_ms, ".1f"),
        figure(_over_floor(row), ".2f", "x"),
    ]


def show_report(rows: Sequence[Row], run: Run) -> None:
    table = new_table("Paged decoding", COLUMNS, words=["fastest peer"])
    for row in rows:
        table.add_row(*_cells(row), style="red" if row.ours.failure else None)
        for peer in row.peers if run.show_all else ():
            table.add_row(
                f"  {peer.impl}", "", "", "", _us(peer), figure(row.over_ours(ms(peer)), ".2f", "x"), style="dim"
            )
    if scored := [row for row in rows if row.workload.scored]:
        ratios = [ratio for row in scored if (ratio := row.over_ours(ms(row.fastest_peer)))]
        means = [figure(geometric_mean(each), ".2f", "x") for each in (ratios, map(_over_floor, scored))]
        table.add_section()
        counted = f"{len(ratios)} of {len(scored)} rows"
        table.add_row("geometric mean of the grid", "", "", counted, "", means[0], "", means[1], style="bold")
    run.show(table)
    run.say(LEGEND)
    places: dict[str, list[str]] = {}
    for row in rows:
        for result in (row.ours, *row.peers):
            for remark in filter(None, (result.failure, result.note)):
                places.setdefault(f"{result.impl}: {remark}", []).append(row.workload.name)
    for text, names in places.items():
        run.say(f"{text} [{'every row' if len(names) == len(rows) else ', '.join(names)}]")
