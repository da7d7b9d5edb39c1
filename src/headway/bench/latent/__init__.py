"""The benchmark of latent decoding."""

from collections.abc import Sequence

from headway.bench.latent import contenders, measure
from headway.bench.latent.report import rows_of, show_report, summary
from headway.bench.latent.workloads import ROWS
from headway.bench.rows import run_workloads
from headway.bench.run import Run
from headway.bench.serving import measuring

PEERS = ["flashinfer", *contenders.PEERS]
# FlashInfer takes minutes to build its kernels.
DEFAULT_ROWS: Sequence[str] = ()


def suites() -> dict[str, list[str]]:
    return {"mla": list(ROWS)}


def run_rows(names: Sequence[str], run: Run) -> None:
    workloads = [run.sized(ROWS[name]) for name in names]
    with measuring(measure, workloads, run) as measured:
        run_workloads(workloads, lambda w: rows_of(w, measured(w), run), show_report, run, summary)
