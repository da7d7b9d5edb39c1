"""The benchmark of `headway.attention`."""

from collections.abc import Sequence

from headway.bench.dense import contenders, drawn, preparation
from headway.bench.dense.models import HOT, MODELS
from headway.bench.dense.runner import run_as_asked
from headway.bench.dense.variants import VARIANTS
from headway.bench.dense.workloads import Workload, all_workloads
from headway.bench.run import Run

PEERS = [peer.name for peer in contenders.PEERS]
# A sample of `models`, with rows that headway wins and rows that it loses. Few, since FlexAttention tunes for each.
DEFAULT_ROWS = ("llama3_8b", "llama3_8b_packed", "mistral_window", "deepseek_v3", "pixart", "bert_padded")


def _fixed_rows() -> dict[str, Workload]:
    return MODELS | HOT | all_workloads() | VARIANTS


def suites() -> dict[str, list[str]]:
    rows: dict[str, list[str]] = {}
    for workload in (*_fixed_rows().values(), preparation.WORKLOAD):
        rows.setdefault(workload.suite, []).append(workload.name)
    return rows | {drawn.SUITE: list(drawn.ROWS)}


def run_rows(names: Sequence[str], run: Run) -> None:
    known = _fixed_rows() | {row: drawn.drawn(row, run.seed) for row in drawn.ROWS if row in names}
    if attending := [known[name] for name in names if name != preparation.WORKLOAD.name]:
        run_as_asked(attending, run, run.sized)
    if preparation.WORKLOAD.name in names:
        preparation.run_row(run)
