"""The benchmark of `headway.paged_attention`."""

from collections.abc import Sequence

from headway.bench.decode import contenders, measure
from headway.bench.decode.report import row_of, show_report
from headway.bench.decode.workloads import ROWS
from headway.bench.rows import run_workloads
from headway.bench.run import Run
from headway.bench.serving import measuring

PEERS = ["flashinfer", *contenders.PEERS]
# FlashInfer takes minutes to build its kernels.
DEFAULT_ROWS: Sequence[str] = ()


def suites() -> dict[str, list[str]]:
    return {suite: [name for name, row in ROWS.items() if row.suite == suite] for suite in ("decode", "serving")}


def run_rows(names: Sequence[str], run: Run) -> None:
    workloads = [run.sized(ROWS[name]) for name in names]
    with measuring(measure, workloads, run) as measured:
        run_workloads(workloads, lambda w: [row_of(w, measured(w), run)], show_report, run)
