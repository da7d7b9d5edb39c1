"""The benchmark of `headway.sparse_mla`."""

from collections.abc import Sequence

from headway.bench.rows import Row, run_workloads, show_remarks
from headway.bench.run import OURS, Run
from headway.bench.serving import Measured, measuring
from headway.bench.sparse import measure
from headway.bench.sparse.workloads import ROWS, Workload
from headway.testing.tables import factor, figure, microseconds, new_table, over

PEERS = [measure.FLASHMLA]
DEFAULT_ROWS: Sequence[str] = ()


def suites() -> dict[str, list[str]]:
    return {"sparse-mla": list(ROWS)}


def _row_of(workload: Workload, measured: Measured, run: Run) -> Row[Workload]:
    setting = workload.record() | {"device": run.device.type, "seed": run.seed}
    results = {entry.impl: result for entry, result in measured.results.items()}
    return Row(workload, "fwd", results, setting, {"flops": workload.flops})


def _show(rows: Sequence[Row[Workload]], run: Run) -> None:
    columns = ("row", "cache", "µs", "TFLOP/s", "FlashMLA µs", "ratio")
    table = new_table("Sparse latent attention", columns, words=["cache"])
    for row in rows:
        w, rate = row.workload, figure(over(row.workload.flops / 1e9, row.ms()), ".0f")
        cells = microseconds(row.ms()), rate, microseconds(row.ms(measure.FLASHMLA)), factor(row.speedup)
        table.add_row(w.name, w.format, *cells, style="red" if row.results[OURS].failure else None)
    run.show(table)
    show_remarks(rows, run)


def run_rows(names: Sequence[str], run: Run) -> None:
    workloads = [run.sized(ROWS[name]) for name in names]
    with measuring(measure, workloads, run) as measured:
        run_workloads(workloads, lambda w: [_row_of(w, measured(w), run)], _show, run)
