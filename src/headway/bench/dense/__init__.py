"""The benchmark of `headway.attention`."""

from collections.abc import Sequence

from headway.bench.dense import contenders, drawn, preparation
from headway.bench.dense.runner import run_named
from headway.bench.dense.variants import VARIANTS
from headway.bench.dense.workloads import all_workloads
from headway.bench.run import Run

__all__ = ["DEFAULT_ROWS", "PEERS", "run_rows", "suites"]

PEERS = [peer.name for peer in contenders.PEERS]
# Few, because FlexAttention compiles twice for each.
DEFAULT_ROWS = (
    "self_d32_t8192",
    "self_d64_t2048",
    "self_d128_t8192",
    "selfm_d64_t8192",
    "flux_4608",
    "causal_gqa_d128_t4096",
)


def suites() -> dict[str, list[str]]:
    rows: dict[str, list[str]] = {}
    for workload in (*all_workloads().values(), *VARIANTS.values(), preparation.WORKLOAD):
        rows.setdefault(workload.suite, []).append(workload.name)
    return rows | {drawn.SUITE: list(drawn.ROWS)}


def run_rows(names: Sequence[str], run: Run) -> None:
    known = all_workloads() | VARIANTS | {row: drawn.drawn(row, run.seed) for row in drawn.ROWS if row in names}
    if attending := [known[name] for name in names if name != preparation.WORKLOAD.name]:
        run_named(attending, run)
    if preparation.WORKLOAD.name in names:
        preparation.run_row(run)
