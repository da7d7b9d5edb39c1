"""The benchmark of `headway.attention`."""

from headway.bench.dense import contenders
from headway.bench.dense.runner import run_rows
from headway.bench.dense.workloads import all_workloads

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
    for workload in all_workloads().values():
        rows.setdefault(workload.suite, []).append(workload.name)
    return rows
