"""Show the measured rows."""

import re
from collections.abc import Sequence

from rich.table import Table

from headway.bench.depth.connections import PLAIN
from headway.bench.depth.workloads import BACKWARD, FORWARD, PUBLISHED, STEP, Training, Workload
from headway.bench.rows import Row as BaseRow
from headway.bench.rows import show_remarks
from headway.bench.run import OURS, Run
from headway.testing.tables import factor, figure, new_table, over

TITLES = {FORWARD: "Depth, forward", BACKWARD: "Depth, backward"}
LEGEND = (
    "/ floor: the time over that of moving the necessary bytes. ratio: the time over headway's. "
    "MB: peak, beyond the inputs, the weights and the optimizer's state."
)
LONGEST_KERNEL_NAME, MOST_KERNELS = 44, 4


class Row(BaseRow[Workload | Training]):
    @property
    def times(self) -> dict[str, float]:
        """Of the contenders that gave the right answer."""
        return {impl: ms for impl in self.results if (ms := self.ms(impl))}

    @property
    def compared(self) -> Sequence[str | None]:
        return list(self.results)

    def competes(self, impl: str) -> bool:
        return impl not in (OURS, PLAIN)

    def __str__(self) -> str:
        return f"{self.pass_name}, ms: " + ", ".join(f"{impl} {figure(self.ms(impl), '.4f')}" for impl in self.results)


def _pass_table(title: str, rows: Sequence[Row], show_all: bool) -> Table:
    columns = ("row", "ms", "floor ms", "/ floor", "peer", "its ms", "ratio")
    table = new_table(title, columns, words=["peer"])
    lines = [(row.workload.name, row.work["floor_ms"], row.times) for row in rows]
    published = [line for line in lines if line[0] in {workload.name for workload in PUBLISHED}]
    if len(published) == len(PUBLISHED):
        everywhere = [name for name in published[0][2] if all(name in times for _, _, times in published)]
        sums = {name: sum(times[name] for _, _, times in published) for name in everywhere}
        lines.append(("the published five, summed", sum(floor for _, floor, _ in published), sums))
    for name, floor, times in lines:
        ours = times.get(OURS)
        cells = [name, figure(ours, ".4f") if ours else "failed", f"{floor:.4f}", factor(over(ours, floor))]
        # Plain PyTorch always shows, since the published figures stand beside it.
        by_time = sorted((peer for peer in times if peer != OURS), key=times.__getitem__)
        peers = [peer for peer in by_time if show_all or peer in (by_time[0], "eager")]
        for peer in peers:
            table.add_row(*cells, peer, f"{times[peer]:.4f}", factor(over(times[peer], ours)))
            cells = [""] * len(cells)
        if not peers:
            table.add_row(*cells)
    return table


def _kernel_table(rows: Sequence[Row], show_all: bool) -> Table:
    table = new_table("Kernels inside the backward", ("row", "of", "kernel", "ms"), words=["of", "kernel"])
    for row in rows:
        for result in row.results.values():
            if show_all or result.impl in (OURS, row.fastest_peer):
                kernels = sorted(result.tags.get("kernel_ms", {}).items(), key=lambda item: -item[1])
                if rest := kernels[MOST_KERNELS:]:
                    kernels[MOST_KERNELS:] = [(f"{len(rest)} more", sum(ms for _, ms in rest))]
                for kernel, ms in kernels:
                    short = re.sub(r"^void |\w+::", "", kernel)[:LONGEST_KERNEL_NAME]
                    table.add_row(row.workload.name, result.impl, short, f"{ms:.4f}")
    return table


def _step_table(row: Row) -> Table:
    table = new_table(f"Training step ({row.workload.name})", ("residuals", "ms", "over plain", "ratio", "MB"))
    plain = row.ms(PLAIN)
    for result in row.results.values():
        ms = row.ms(result.impl)
        table.add_row(
            result.impl,
            figure(ms, ".2f"),
            figure(ms / plain - 1 if ms and plain else None, "+.1%"),
            factor(row.ratio(result.impl)),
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
    show_remarks(rows, run)
