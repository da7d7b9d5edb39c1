"""Show the measured rows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.table import Table

from headway.bench.depth.connections import PLAIN
from headway.bench.depth.workloads import BACKWARD, FORWARD, PUBLISHED, STEP
from headway.bench.records import Result
from headway.bench.run import OURS, Run
from headway.bench.tables import figure, new_table

TITLES = {FORWARD: "Depth, forward", BACKWARD: "Depth, backward"}
LEGEND = (
    "/ floor: the time over that of moving the necessary bytes. ratio: the time over headway's. "
    "MB: peak, beyond the inputs, the weights and the optimizer's state."
)
LONGEST_KERNEL_NAME, MOST_KERNELS = 44, 4


class Row(NamedTuple):
    """One pass over one workload. `times` has the contenders that gave the right answer."""

    name: str
    pass_name: str
    floor_ms: float | None
    results: Sequence[Result]

    @property
    def times(self) -> dict[str, float]:
        return {result.impl: result.timing.ms for result in self.results if result.timing}

    @property
    def fastest_peer(self) -> str | None:
        return _fastest_peer(self.times)

    def __str__(self) -> str:
        times = (f"{result.impl} {figure(self.times.get(result.impl), '.4f')}" for result in self.results)
        return f"{self.name} {self.pass_name}, ms: {', '.join(times)}"


def _fastest_peer(times: dict[str, float]) -> str | None:
    return min((name for name in times if name not in (OURS, PLAIN)), key=times.__getitem__, default=None)


def _over(a: float | None, b: float | None) -> str:
    return figure(a / b if a and b else None, ".2f", "x")


def _pass_table(title: str, rows: Sequence[Row], show_all: bool) -> Table:
    columns = ("row", "ms", "floor ms", "/ floor", "peer", "its ms", "ratio")
    table = new_table(title, columns, words=["peer"])
    lines = [(row.name, row.floor_ms or 0, row.times) for row in rows]
    published = [line for line in lines if line[0] in {workload.name for workload in PUBLISHED}]
    if len(published) == len(PUBLISHED):
        everywhere = [name for name in published[0][2] if all(name in times for _, _, times in published)]
        sums = {name: sum(times[name] for _, _, times in published) for name in everywhere}
        lines.append(("the published five, summed", sum(floor for _, floor, _ in published), sums))
    for name, floor, times in lines:
        ours = times.get(OURS)
        cells = [name, figure(ours, ".4f") if ours else "failed", f"{floor:.4f}", _over(ours, floor)]
        # Plain PyTorch always shows, since the published figures stand beside it.
        peers = [peer for peer in times if peer != OURS and (show_all or peer in (_fastest_peer(times), "eager"))]
        for peer in sorted(peers, key=times.__getitem__):
            table.add_row(*cells, peer, f"{times[peer]:.4f}", _over(times[peer], ours))
            cells = [""] * len(cells)
        if not peers:
            table.add_row(*cells)
    return table


def _kernel_table(rows: Sequence[Row], show_all: bool) -> Table:
    table = new_table("Kernels inside the backward", ("row", "of", "kernel", "ms"), words=["of", "kernel"])
    for row in rows:
        for result in row.results:
            if show_all or result.impl in (OURS, row.fastest_peer):
                kernels = sorted(result.tags.get("kernel_ms", {}).items(), key=lambda item: -item[1])
                if rest := kernels[MOST_KERNELS:]:
                    kernels[MOST_KERNELS:] = [(f"{len(rest)} more", sum(ms for _, ms in rest))]
                for kernel, ms in kernels:
                    short = re.sub(r"^void |\w+::", "", kernel)[:LONGEST_KERNEL_NAME]
                    table.add_row(row.name, result.impl, short, f"{ms:.4f}")
    return table


def _step_table(row: Row) -> Table:
    table = new_table(f"Training step ({row.name})", ("residuals", "ms", "over plain", "ratio", "MB"))
    plain = row.times.get(PLAIN)
    for result in row.results:
        ms = row.times.get(result.impl)
        table.add_row(
            result.impl,
            figure(ms, ".2f"),
            figure(ms / plain - 1 if ms and plain else None, "+.1%"),
            _over(ms, row.times.get(OURS)),
            figure(result.peak_bytes and result.peak_bytes / 1e6, ".0f"),
        )
    return table


def show_report(rows: Sequence[Row], run: Run) -> None:
    passes = {name: [row for row in rows if row.pass_name == name] for name in (FORWARD, BACKWARD, STEP)}
    tables = [_pass_table(title, passes[name], run.show_all) for name, title in TITLES.items()]
    for table in (*tables, _kernel_table(passes[BACKWARD], run.show_all), *map(_step_table, passes[STEP])):
        if table.row_count:
            run.show(table)
    run.say(LEGEND)
    remarks: dict[str, dict[str, None]] = {}
    for row in rows:
        for result in row.results:
            unsteady = "times vary by more than a tenth" if result.timing and result.timing.odd else None
            for remark in filter(None, (result.failure, result.note, unsteady)):
                remarks.setdefault(f"{result.impl}: {remark}", {})[row.name] = None
    for remark, names in remarks.items():
        run.say(f"{remark} ({', '.join(names)})")
